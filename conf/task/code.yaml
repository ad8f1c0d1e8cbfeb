# @package _global_
defaults:
  - /intervention@interventions.payload: payload

task:
  _target_: kvlab.tasks.code.Code
  train_size: 4096
  val_size: 32
  test_size: 256
  batch_size: 16
  num_variables: 3
  chain_length: 1
  operations: [copy, swap, set]  # also increment
  train_roles: [read, written, read_written]
  untouched_per_world: null  # the most untouched questions of a training world; null is all
  donor: disjoint  # other values; permuted: the same values in other places; reordered: the lines in another order
  filler: ""  # a line after the operation, which adds the view filler_only
  names: null  # null is the built-in list
  vocabulary: null
  formats: {}  # for example +task.formats.question="'{name} is'"
  instruction: "# Keep track of the value of each variable."
  chat: false
