# @package _global_
defaults:
  - /intervention@interventions.payload: payload

task:
  _target_: kvlab.tasks.tomi.Tomi
  path: ???  # a folder with ToMi's *train.txt and *test.txt, or one such file
  train_size: null  # the most stories to use; null is all
  val_size: 16
  test_size: null
  train_roles: null  # any of memory, reality, first_order, second_order; null is all
  batch_size: 16
  instruction: "Read the story, and answer the question."
  chat: false
