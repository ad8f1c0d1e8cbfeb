"""Load, write, read and generate: the only code that knows transformers."""
