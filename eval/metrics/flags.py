"""Reliability flags: the conditions under which a number is misleading. All tables and plots use these."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from eval.stats.clusters import MIN_CLUSTER_COUNT, Clusters

MIN_ANSWER_RATE = 0.9  # below it a run is never ranked or named best
OUTLIER_SHARE_THRESHOLD = 0.1
MISSING_FOLLOW_UP_THRESHOLD = 0.005  # each has an error of 1, so this many can move the second decimal
ERROR_CAP = 1.0  # the relative error of a missing answer. A reply with a larger error is an outlier.
MIN_EFFECTIVE_LAYOUTS = 200  # below it, benchmarks/coverage.py measures under 92% coverage for a change in MRCE


@dataclass(frozen=True)
class FlagInputs:
    """The statistics that decide a number's flags. The defaults raise no flag."""

    answer_rate: float = 1.0
    outlier_fraction: float = 0.0  # the largest fraction of the number that one outlier contributes
    missing_follow_up_rate: float = 0.0  # the fraction of rows with no count and no follow-up
    small_sample: bool = False  # see `is_small_sample`


@dataclass(frozen=True)
class ReliabilityFlag:
    """A flag's representations, and the predicate that raises it."""

    symbol: str
    latex: str
    name: str  # in a CSV file
    meaning: str
    applies: Callable[[FlagInputs], bool]


Flags = tuple[ReliabilityFlag, ...]

OUTLIER_FLAG = ReliabilityFlag(
    "†",
    r"$^\dagger$",
    "one reply",
    f"One outlier reply makes {OUTLIER_SHARE_THRESHOLD:.0%} or more of it.",
    lambda inputs: inputs.outlier_fraction >= OUTLIER_SHARE_THRESHOLD,
)
LOW_ANSWER_RATE_FLAG = ReliabilityFlag(
    "‡",
    r"$^\ddagger$",
    "few answers",
    f"Under {MIN_ANSWER_RATE:.0%} of its rows were answered.",
    lambda inputs: inputs.answer_rate < MIN_ANSWER_RATE,
)
MISSING_FOLLOW_UP_FLAG = ReliabilityFlag(
    "§",
    r"$^\S$",
    "no follow-up",
    f"{MISSING_FOLLOW_UP_THRESHOLD:.1%} or more of its rows gave no count and got no follow-up.",
    lambda inputs: inputs.missing_follow_up_rate >= MISSING_FOLLOW_UP_THRESHOLD,
)
SMALL_SAMPLE_FLAG = ReliabilityFlag(
    "¶",
    r"$^\P$",
    "small sample",
    "Too few images for a reliable interval. Read the capped MRCE first.",
    lambda inputs: inputs.small_sample,
)
FLAGS = (OUTLIER_FLAG, LOW_ANSWER_RATE_FLAG, MISSING_FOLLOW_UP_FLAG, SMALL_SAMPLE_FLAG)


def compute_flags(inputs: FlagInputs) -> Flags:
    """Return the flags that `inputs` raise."""
    return tuple(flag for flag in FLAGS if flag.applies(inputs))


def merge_flags(flag_sets: Iterable[Flags]) -> Flags:
    """Return the union of `flag_sets`, in the order of `FLAGS`."""
    names = {flag.name for flags in flag_sets for flag in flags}
    return tuple(flag for flag in FLAGS if flag.name in names)


def serialize_flags(flags: Flags) -> str:
    """Return `flags` as the text of a `marks` column."""
    return "; ".join(flag.name for flag in flags)


def parse_flags(names: str) -> Flags:
    """Return the flags whose `names` are in the text of a `marks` column."""
    return tuple(flag for flag in FLAGS if flag.name in names.split("; "))


def is_outlier(absolute_errors: np.ndarray | float, counts: np.ndarray | float) -> np.ndarray:
    """Return whether `absolute_errors` exceed the true `counts`, or exceed 1 where the true count is 0."""
    return np.greater(absolute_errors, ERROR_CAP * np.maximum(counts, 1))


def is_small_sample(counts: np.ndarray, clusters: Clusters) -> bool:
    """Decide whether a random sample of layouts is too small for an interval of an uncapped relative error.

    An error weighs 1 / count, so a few layouts with low counts can dominate the mean, and a small sample often lacks
    them. Only `counts` are used, because the samples whose intervals miss are those whose answers show no large error.

    Args:
        counts: Each row's true count, or NaN for a row to ignore.
        clusters: The rows' layouts.

    Returns:
        Whether Kish's effective sample size under those weights is below `MIN_EFFECTIVE_LAYOUTS`. False if there are
        too few layouts for any interval, or if the counts are balanced, which shows that they were not sampled.
    """
    positive_counts = np.where(counts > 0, counts, np.nan)
    count_sums = clusters.sum_scores(positive_counts)
    if count_sums.scored_cluster_count < MIN_CLUSTER_COUNT:
        return False
    is_scored = count_sums.sizes > 0
    values, frequencies = np.unique(count_sums.sums[is_scored] / count_sums.sizes[is_scored], return_counts=True)
    if len(set(frequencies)) == 1 and len(set(np.diff(values))) <= 1:
        return False
    weights = clusters.sum_values(1 / positive_counts)
    return bool(weights.sum() ** 2 / (weights**2).sum() < MIN_EFFECTIVE_LAYOUTS)


def compute_largest_fraction(parts: np.ndarray, total: float) -> float:
    """Return the largest magnitude in `parts` divided by `total`, or 0 if that is undefined."""
    return float(np.abs(parts).max() / total) if len(parts) and total else 0.0
