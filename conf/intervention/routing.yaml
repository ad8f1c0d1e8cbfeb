# Needs task.num_variables=5 or more.
_target_: kvlab.interventions.routing.Routing
span: null  # null is the task's operation
layers: null
parts: kv
limit: null
