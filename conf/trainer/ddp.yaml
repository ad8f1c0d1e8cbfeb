defaults:
  - default
  - _self_

strategy: ddp
devices: auto  # every card, or two processes on a CPU. task.batch_size is shared among them.
