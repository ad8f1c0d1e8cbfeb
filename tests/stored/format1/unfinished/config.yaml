format: 1
command: train
choices:
  model: smollm2_360m
  quantization: none
  task: boxes
  regime: isolation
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
  payload:
    _target_: kvlab.interventions.transplant.Transplant
    span: null
    donor_span: null
    layers: null
    kv_heads: null
    parts: kv
    recompute: false
    empty_donor: false
    view: op_only
    roles: null
    limit: null
    name: payload
task:
  _target_: kvlab.tasks.boxes.Boxes
  train_size: 8
  val_size: 3
  test_size: 3
  batch_size: 4
  num_variables: 3
  chain_length: 1
  operations:
  - swap
  train_roles:
  - read
  - written
  - read_written
  untouched_per_world: null
  donor: disjoint
  filler: ''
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
  learning_rate: 0.0002
  weight_decay: 0.01
  warmup_steps: 10
  decay_share: 0.33
  checkpoint_activations: false
  _target_: kvlab.regimes.reader.Isolation
  view: op_only
  open_share: 0.0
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
    every_n_steps: 1
  progress:
    _target_: kvlab.reporting.progress.Progress
id: 6a533087a1717726
