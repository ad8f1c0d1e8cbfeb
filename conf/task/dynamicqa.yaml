defaults:
  - /_sources@_here_

_target_: kvlab.tasks.dynamicqa.DynamicQA
path: null  # one part's file, or a folder with static.csv, temporal.csv or disputable.csv; null is the hub
part: static
folds: 2
