_target_: kvlab.tasks.file.FileTask
path: ???  # JSON Lines, CSV or TSV
spans: null  # the fields that make the context, in order; null for chat transcripts
operation_span: null  # what the view op_only shows; null is the last span
max_candidates: 16
batch_size: 16
instruction: ""
chat: false
