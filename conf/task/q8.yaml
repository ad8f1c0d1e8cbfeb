# @package _global_
defaults:
  - transitions
  - _self_

task:
  table: q8
  path: null
