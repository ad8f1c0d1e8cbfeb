# A control: a reader of equal rank that sees neither the state nor the operation.
defaults:
  - /_training@_here_

_target_: kvlab.regimes.reader.ReaderTraining
view: blocked
