"""Analyses of a model's internals: `diagnose`, `explain` and `tune`."""
