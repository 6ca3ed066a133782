"""Utilities that the dataset builder, the evaluation and the leaderboard share. Imports no torch."""

from vlm_count.logs import configure_package_logger

configure_package_logger(__name__)
