# @package _global_
# What `make run` trains, tuned on validation data for the default model and task. Muon leaves the initial plateau in
# about 150 steps, so 512 steps on half of the examples suffice.
cache_gb: 1
task:
  train_size: 2048
regime:
  optimizer: muon
  learning_rate: 4e-3
  decay_share: 0.6
trainer:
  max_epochs: 4
