_target_: kvlab.interventions.scratchpad.own_prefix.OwnPrefix
layer: null  # the stream entering it; null is at 12/28 of the depth
rank: 16
limit: null
