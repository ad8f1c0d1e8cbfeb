# @package _global_
defaults:
  - /quantization: nf4

model:
  name_or_path: Qwen/Qwen3-32B
  revision: null
  dtype: auto
