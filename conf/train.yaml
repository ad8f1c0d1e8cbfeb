defaults:
  - _common
  - _self_
  - model: smollm2_360m
  - task: boxes
  - regime: isolation
  - intervention: null  # runs after each epoch, beside the views and the task's own interventions
  - trainer: default
  - logger: csv
  - callbacks: default
  - experiment: null
  - override hydra/job_logging: stdout
  - override hydra/help: kvlab

with_base: true  # also test the base model

# Settings sized for a CPU, by model. Adapting only the upper layers biases `locate` towards them.
cpu_size:
  HuggingFaceTB/SmolLM2-360M-Instruct: {layers: 18-31, learning_rate: 2e-3, scratchpad_rate: 1e-3}
  HuggingFaceTB/SmolLM2-135M-Instruct: {layers: 16-29, learning_rate: 2e-3, scratchpad_rate: 1e-3}
