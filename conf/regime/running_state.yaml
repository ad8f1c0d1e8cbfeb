# @package _global_
defaults:
  - final_answer
  - _self_

regime:
  _target_: kvlab.regimes.scratchpad.RunningState
