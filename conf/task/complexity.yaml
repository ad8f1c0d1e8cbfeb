defaults:
  - /_conversations@_here_
  - _self_

_target_: kvlab.tasks.retention.Complexity
num_facts: 20
turns: 10
ask_every: 9  # turns; the first and last are always asked
reader_turns: 2  # the turns before the question, for readers and cache edits
batch_size: 8
