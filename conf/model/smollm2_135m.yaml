# @package _global_
defaults:
  - /quantization: none

model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: null
  dtype: auto
