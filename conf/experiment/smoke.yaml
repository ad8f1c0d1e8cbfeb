# @package _global_
# A real run in under a minute. It checks the set-up, and is too short to learn the task.
defaults:
  - override /model: smollm2_135m

task:
  train_size: 64
  val_size: 8
  test_size: 16
trainer:
  max_epochs: 2
