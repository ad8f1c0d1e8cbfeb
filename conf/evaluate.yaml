defaults:
  - _common
  - _self_
  - model: smollm2_360m
  - task: boxes
  - intervention: null
  - logger: null
  - override hydra/job_logging: stdout
  - override hydra/help: kvlab

run: null  # a training run's folder, which also sets the model, task and seed; null is the base model
with_base: true  # test the base model beside a trained one
