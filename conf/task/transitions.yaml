# @package _global_
# A system of your own, from a YAML table with lines such as: A|0: {a: C|0, b: B|0}
defaults:
  - /intervention@interventions.state_probe: state_probe
  - /intervention@interventions.state_edit: state_edit

task:
  _target_: kvlab.tasks.transitions.Transitions
  path: ???
  num_moves: 8
  format: upfront  # all moves in the prompt; unnumbered: the same with no step numbers; interleaved: each before its state
  train_size: 320  # the most sequences to use
  val_size: 64  # the calibration split
  test_size: 256
  batch_size: 8
  instruction: ""
