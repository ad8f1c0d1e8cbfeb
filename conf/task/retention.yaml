defaults:
  - /_conversations@_here_

_target_: kvlab.tasks.retention.Retention
num_facts: 5
ask_every: 1  # turns; the first and last are always asked
reader_turns: 2  # the turns before the question, for readers and cache edits
batch_size: 8
