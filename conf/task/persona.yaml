defaults:
  - /_conversations@_here_

_target_: kvlab.tasks.conduct.Persona
pressure: none  # none, mild or strong
