"""Metric directories for `evaluate.load`."""

from pathlib import Path

MRCE_METRIC = str(Path(__file__).resolve().parent / "mrce")
