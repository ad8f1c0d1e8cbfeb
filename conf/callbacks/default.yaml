checkpoint:
  _target_: kvlab.regimes.checkpoints.Checkpoint
  every_n_steps: 100  # and after each epoch
progress:
  _target_: kvlab.reporting.progress.Progress
