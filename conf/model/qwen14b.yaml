# @package _global_
defaults:
  - /quantization: none

model:
  name_or_path: Qwen/Qwen2.5-14B-Instruct
  revision: null
  dtype: auto
