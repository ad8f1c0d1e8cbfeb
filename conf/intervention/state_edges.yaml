_target_: kvlab.interventions.scratchpad.state_edges.StateEdges
layer: null  # the stream entering it; null is at 12/28 of the depth
rank: 16
by_head: false  # an edge is one head, not a whole layer
max_edges: 4
enough: 0.9  # the search ends once this share of the effect is gone
limit: null
