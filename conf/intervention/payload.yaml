# The same operation over other values: does the reader give the donor's value?
defaults:
  - transplant
  - _self_

name: payload
view: op_only
