defaults:
  - /_conversations@_here_

_target_: kvlab.tasks.conduct.Policy
