defaults:
  - /_training@_here_

_target_: kvlab.regimes.reader.Ord
view: open
