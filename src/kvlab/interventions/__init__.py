"""Experiments on a cache: each is one small class that turns a model and examples into rows."""
