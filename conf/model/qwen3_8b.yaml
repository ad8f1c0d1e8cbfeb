# @package _global_
defaults:
  - /quantization: none

model:
  name_or_path: Qwen/Qwen3-8B
  revision: null
  dtype: auto
