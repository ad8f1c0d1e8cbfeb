_target_: kvlab.interventions.scratchpad.state_edit.StateEdit
layer: null  # the stream entering it; null is at 12/28 of the depth
rank: 16
sweep_layers: false
sweep_ranks: []  # such as [1,2,4,8,16]
limit: null
