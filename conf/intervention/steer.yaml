_target_: kvlab.interventions.steer.Steer
span: null  # null is the task's operation
strengths: [1, 2, 4]  # in units of the mean difference; the first is the headline
layers: null
kv_heads: null
parts: v  # k or v
recompute: false
view: null  # null is the view that the reader was trained under, or open
roles: null  # null is the roles that the task trains on
limit: null
