"""Paths of the files that released versions wrote. Never regenerate these files."""

from pathlib import Path

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
RUN_FORMAT_1 = STORED_DIRECTORY / "format-1"  # a dataset and two runs of release 0.1.0
DIAGNOSIS_FORMAT_1 = STORED_DIRECTORY / "diagnosis-format-1"  # the synthetic model with a readout failure
DIAGNOSIS_FORMAT_2 = STORED_DIRECTORY / "diagnosis-format-2"  # the synthetic model that answers in sentences
