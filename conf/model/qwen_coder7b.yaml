# @package _global_
defaults:
  - /quantization: none

model:
  name_or_path: Qwen/Qwen2.5-Coder-7B
  revision: null
  dtype: auto
