"""Attention maps, per-word maps and LPV relevance for one question."""
