_target_: kvlab.interventions.scratchpad.state_probe.StateProbe
layer: null  # the stream entering it; null is at 12/28 of the depth
limit: null
