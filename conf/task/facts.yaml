defaults:
  - /_sources@_here_

_target_: kvlab.tasks.facts.Facts
path: null  # a file with the columns relation, question, answer and statement; null is the built-in facts
folds: 4
