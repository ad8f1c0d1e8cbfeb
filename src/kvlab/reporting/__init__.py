"""Results as tables, figures, files and logs."""
