# @package _global_
defaults:
  - /quantization: none

model:
  name_or_path: mistralai/Mixtral-8x7B-Instruct-v0.1
  revision: null
  dtype: auto
  # NF4 leaves the fused experts unquantized, so it would save little of the 93 GB.
