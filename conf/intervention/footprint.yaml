# Needs task.num_variables=5 or more, and a reader trained on every role.
_target_: kvlab.interventions.footprint.Footprint
limit: null
