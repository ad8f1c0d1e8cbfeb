_target_: kvlab.interventions.transplant.Transplant
span: null  # null is the task's operation
donor_span: null
layers: null  # a number, a list or a range such as 20-23; null is all
kv_heads: null
parts: kv
recompute: false
empty_donor: false  # one more control, on boxes and code
view: null  # null is the view that the reader was trained under, or open
roles: null  # null is the roles that the task trains on
limit: null  # the most examples to use
