_target_: kvlab.interventions.probe.Probe
span: null  # null is the task's operation
layers: null
parts: v  # k or v
roles: null  # they must leave one question for each example
split: val  # or train
limit: null
