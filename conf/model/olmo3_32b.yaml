# @package _global_
defaults:
  - /quantization: nf4

model:
  name_or_path: allenai/Olmo-3.1-32B-Instruct
  revision: null
  dtype: auto
