# @package _global_
defaults:
  - /quantization: nf4

model:
  name_or_path: Qwen/Qwen2.5-32B-Instruct
  revision: null
  dtype: auto
