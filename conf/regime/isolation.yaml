defaults:
  - /_training@_here_

_target_: kvlab.regimes.reader.Isolation
view: op_only
open_share: 0.0  # of the training examples, which are then read with nothing hidden
