format: 1
command: train
choices:
  model: smollm2_360m
  quantization: none
  task: q8
  regime: running_state
  intervention: null
  trainer: default
  logger: csv
  callbacks: default
seed: 0
device: auto
device_map: null
cache_gb: auto
disk_cache_gb: auto
with_base: true
cpu_size:
  HuggingFaceTB/SmolLM2-360M-Instruct:
    layers: 18-31
    learning_rate: 0.002
    scratchpad_rate: 0.001
  HuggingFaceTB/SmolLM2-135M-Instruct:
    layers: 16-29
    learning_rate: 0.002
    scratchpad_rate: 0.001
quantization:
  kind: none
model:
  name_or_path: model
  revision: null
  dtype: float32
interventions:
  state_probe:
    _target_: kvlab.interventions.scratchpad.state_probe.StateProbe
    layer: null
    limit: null
  state_edit:
    _target_: kvlab.interventions.scratchpad.state_edit.StateEdit
    layer: null
    rank: 2
    sweep_layers: false
    sweep_ranks: []
    limit: null
  payload: null
task:
  _target_: kvlab.tasks.transitions.Transitions
  path: null
  num_moves: 3
  format: upfront
  train_size: 8
  val_size: 3
  test_size: 3
  batch_size: 4
  instruction: ''
  table: q8
regime:
  rank: 2
  alpha: 32
  targets:
  - q_proj
  - k_proj
  - v_proj
  - o_proj
  layers: null
  learning_rate: 0.0002
  weight_decay: 0.01
  warmup_steps: 10
  decay_share: 0.33
  checkpoint_activations: false
  _target_: kvlab.regimes.scratchpad.RunningState
trainer:
  _target_: lightning.Trainer
  accelerator: auto
  max_epochs: 2
  max_steps: -1
  gradient_clip_val: 1.0
  accumulate_grad_batches: 1
  log_every_n_steps: 10
  enable_model_summary: false
logger:
  _target_: kvlab.reporting.loggers.Csv
  name: logs
  version: ''
callbacks:
  checkpoint:
    _target_: kvlab.regimes.checkpoints.Checkpoint
    every_n_steps: 100
  progress:
    _target_: kvlab.reporting.progress.Progress
id: e75d23d1ebe7b662
