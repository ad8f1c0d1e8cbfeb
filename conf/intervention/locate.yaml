defaults:
  - transplant
  - _self_

_target_: kvlab.interventions.locate.Locate
keep: 0.8  # the share of the whole span's effect that the window must keep
screen: null  # measure only this many cells, chosen by a gradient estimate
limit: 32  # examples in each of the two splits
