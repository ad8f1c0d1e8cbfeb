_target_: kvlab.interventions.scratchpad.tracking.Tracking
limit: null
