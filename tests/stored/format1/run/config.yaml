format: 1
choices:
  model: smollm2_360m
  quantization: none
  task: boxes
  regime: isolation
  intervention: null
seed: 0
device: auto
cache_gb: 3
cpu_size:
  HuggingFaceTB/SmolLM2-360M-Instruct:
    layers: 18-31
    learning_rate: 0.002
  HuggingFaceTB/SmolLM2-135M-Instruct:
    layers: 16-29
    learning_rate: 0.002
quantization:
  kind: none
model:
  name_or_path: model
  revision: null
  dtype: float32
interventions:
  payload:
    _target_: kvlab.interventions.transplant.Transplant
    span: null
    donor_span: null
    layers: null
    kv_heads: null
    parts: kv
    recompute: false
    view: op_only
    roles: null
    limit: null
    name: payload
task:
  _target_: kvlab.tasks.boxes.Boxes
  train_size: 32
  val_size: 2
  test_size: 4
  batch_size: 16
  num_variables: 3
  chain_length: 1
  operations:
  - swap
  train_roles:
  - read
  - written
  - read_written
  names: null
  vocabulary: null
  formats: {}
  instruction: Keep track of which object is in which box.
  chat: false
regime:
  rank: 2
  alpha: 32
  targets:
  - q_proj
  - k_proj
  - v_proj
  - o_proj
  layers: null
  learning_rate: 0.02
  weight_decay: 0.01
  warmup_steps: 0
  decay_share: 0.33
  _target_: kvlab.regimes.reader.Isolation
  view: op_only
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
  _target_: lightning.pytorch.loggers.CSVLogger
  name: logs
  version: ''
callbacks:
  checkpoint:
    _target_: lightning.pytorch.callbacks.ModelCheckpoint
    dirpath: run/checkpoints
    filename: last
    enable_version_counter: false
  progress:
    _target_: kvlab.reporting.progress.Progress
