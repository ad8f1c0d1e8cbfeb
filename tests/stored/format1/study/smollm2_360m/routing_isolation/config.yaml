format: 1
command: evaluate
choices:
  model: smollm2_360m
  quantization: none
  task: boxes
  regime: null
  intervention: routing
  trainer: null
  logger: null
  callbacks: null
seed: 0
device: auto
device_map: null
cache_gb: auto
disk_cache_gb: auto
run: study/smollm2_360m/isolation
with_base: true
quantization:
  kind: none
model:
  name_or_path: model
  revision: null
  dtype: float32
interventions:
  payload: null
task:
  _target_: kvlab.tasks.boxes.Boxes
  train_size: 8
  val_size: 3
  test_size: 3
  batch_size: 4
  num_variables: 5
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
intervention:
  _target_: kvlab.interventions.routing.Routing
  span: null
  layers: null
  parts: kv
  limit: null
id: dc554bf431426da8
