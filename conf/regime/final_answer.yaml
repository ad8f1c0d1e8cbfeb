# @package _global_
defaults:
  - /_training@regime
  - _self_

regime:
  _target_: kvlab.regimes.scratchpad.FinalAnswer
  layers: null
  learning_rate: ${oc.select:'cpu_size.${model.name_or_path}.scratchpad_rate',2e-4}

interventions:
  payload: null  # it tests readers
