# @package _global_
defaults:
  - /quantization: none

model:
  name_or_path: allenai/Olmo-3-7B-Instruct
  revision: null
  dtype: auto
