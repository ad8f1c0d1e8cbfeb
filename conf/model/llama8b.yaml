# @package _global_
defaults:
  - /quantization: nf4

model:
  name_or_path: meta-llama/Llama-3.1-8B-Instruct
  revision: null
  dtype: auto
