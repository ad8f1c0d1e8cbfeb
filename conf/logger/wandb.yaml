_target_: kvlab.reporting.loggers.Wandb
project: kvlab
entity: null
name: null  # null is the job's overrides
group: null  # null is the sweep's folder
offline: false  # with no login, the run is offline in any case
