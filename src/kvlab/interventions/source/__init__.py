"""The source trace: what a model reads when it says where its answer came from."""
