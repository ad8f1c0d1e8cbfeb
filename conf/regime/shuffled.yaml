# A control: a reader of equal rank that is trained on other worlds' caches.
defaults:
  - /_training@_here_

_target_: kvlab.regimes.reader.Shuffled
view: op_only
