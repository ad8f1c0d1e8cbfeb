"""Intervals, metrics and subspaces."""
