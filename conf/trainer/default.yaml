_target_: lightning.Trainer
accelerator: auto
max_epochs: 5
max_steps: -1
gradient_clip_val: 1.0
accumulate_grad_batches: 1
log_every_n_steps: 10
enable_model_summary: false
