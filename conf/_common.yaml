# @package _global_
seed: 0
device: ${oc.select:trainer.accelerator,auto}  # auto, cpu, mps, cuda or cuda:1
device_map: null  # auto or balanced spreads the layers over several cards
cache_gb: auto  # memory for written caches; auto is half of what is free, and at most 3 without CUDA
disk_cache_gb: auto  # temporary disk space for caches that a sweep's or study's jobs share; auto is 20, or 0 with CUDA
resume: null  # the folder of an unfinished run, which sets everything else

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}-${hydra.job.config_name}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}-sweep
  output_subdir: null  # kvlab writes the resolved config.yaml itself
  callbacks:
    sweep_directory:
      _target_: kvlab.cli.run_directory.SweepDirectoryCheck
  job:
    chdir: false
  job_logging:
    root:
      level: WARNING
