_target_: kvlab.interventions.knockout.Knockout
span: null  # null is the task's operation
to: null  # a later span that may not attend to it; null is the question
layers: null
heads: null
sweep: null  # layers or heads
view: null  # null is the view that the reader was trained under, or open
roles: null  # null is the roles that the task trains on
limit: null
