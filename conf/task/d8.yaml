# @package _global_
defaults:
  - transitions
  - _self_

task:
  table: d8
  path: null
