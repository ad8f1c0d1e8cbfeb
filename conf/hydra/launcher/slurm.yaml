# One card for each job. A job that is preempted or runs out of time is queued again, and goes on from its checkpoint.
defaults:
  - submitit_slurm

name: kvlab
partition: null
gres: gpu:1
cpus_per_task: 8
mem_gb: 64
timeout_min: 720
max_num_timeout: 10
array_parallelism: 40
