"""Cluster sums, confidence intervals and permutation tests."""
