# @package _global_
defaults:
  - /quantization: nf4

model:
  name_or_path: mistralai/Mistral-7B-v0.3
  revision: null
  dtype: auto
