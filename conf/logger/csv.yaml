_target_: kvlab.reporting.loggers.Csv
name: logs
version: ""
