# @package _global_
defaults:
  - /quantization: none

model:
  name_or_path: meta-llama/Llama-3.2-1B-Instruct
  revision: null
  dtype: float32
