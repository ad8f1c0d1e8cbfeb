# No logs.
