"""Error estimates and paired tests that the parts of a diagnosis share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from eval.analysis.common import EstimateColumns, build_interval_columns
from eval.metrics.core import INTERVALS, compute_relative_errors, find_best_constant, score_predictions
from eval.metrics.paired import PairedDifference, get_significant_sign
from eval.stats.clusters import Clusters

CAPPED_MRCE = "capped_mrce"  # the metric that a diagnosis tests, plots and quotes
METRICS = ("mrce", CAPPED_MRCE, "accuracy")
FINDING_SIGNIFICANCE_LEVEL = 0.01  # a report makes about five claims, so about 5% of reports have a false positive
TRUE_COUNT, MODEL_ANSWER = "count", "answer"  # the targets of a probe or of the lens
# Values of the column `read_by`.
MODEL_REPLY, BEST_PROBE, BEST_GUESS = "the model's reply", "the best probe", "control: best single guess"
SHUFFLED_CONTROL, PIXEL_CONTROL = "control: shuffled labels", "control: raw pixels"


@dataclass(frozen=True)
class SectionResult:
    """The findings and tables of one part of a diagnosis."""

    findings: list[str]
    tables: dict[str, pd.DataFrame]


def estimate_errors(
    predictions: np.ndarray, true_counts: np.ndarray, clusters: Clusters, metrics: Sequence[str] = METRICS
) -> EstimateColumns:
    """Estimate each of `metrics` for `predictions` against `true_counts`, with an interval over `clusters`.

    Rows whose true count is NaN are skipped.
    """
    row_scores = score_predictions(predictions, true_counts)
    columns: EstimateColumns = {}
    for metric in metrics:
        sums = clusters.sum_scores(np.where(np.isnan(true_counts), np.nan, row_scores[metric]))
        columns |= build_interval_columns(metric, sums.mean, INTERVALS[metric](sums))
    return columns


def estimate_row_errors(predictions: np.ndarray, rows: pd.DataFrame, fixed_counts: bool = False) -> EstimateColumns:
    """Estimate each of `METRICS` on `rows`, averaged over the fits of `predictions`: [rows] or [fits, rows].

    `fixed_counts` is as in `Clusters.from_rows`.
    """
    repeated_rows = pd.concat([rows] * (predictions.size // len(rows)))
    clusters = Clusters.from_rows(repeated_rows, fixed_counts)
    return estimate_errors(predictions.ravel(), repeated_rows["count"].to_numpy(dtype=float), clusters)


def is_below_zero(differences: np.ndarray, clusters: Clusters) -> bool:
    """Test whether the mean of the paired `differences` is significantly negative, permuting within `clusters`."""
    difference = PairedDifference.from_cluster_sums(clusters.sum_scores(differences))
    if difference is None:
        return False
    return get_significant_sign(difference.mean, difference.p, FINDING_SIGNIFICANCE_LEVEL) < 0


def compute_capped_errors(predictions: np.ndarray, rows: pd.DataFrame) -> np.ndarray:
    """Return the capped relative error of each of `rows`, averaged over the fits of `predictions`: [fits, rows]."""
    errors = compute_relative_errors(np.atleast_2d(predictions), rows["count"].to_numpy(dtype=float))
    return np.asarray(errors.clip(max=1).mean(axis=0))


def has_lower_error(predictions: np.ndarray, reference: np.ndarray, rows: pd.DataFrame) -> bool:
    """Test whether `predictions` have a significantly lower error than the `reference` predictions on `rows`.

    The error is capped, so that one outlier neither creates nor hides a difference.
    """
    differences = compute_capped_errors(predictions, rows) - compute_capped_errors(reference, rows)
    return is_below_zero(differences, Clusters.from_rows(rows))


def is_better_than_constant(predictions: np.ndarray, rows: pd.DataFrame) -> bool:
    """Test whether `predictions` beat the constant answer that has the lowest capped error on the same `rows`."""
    counts = rows["count"].to_numpy(dtype=float)
    return has_lower_error(predictions, np.full(len(rows), find_best_constant(counts, CAPPED_MRCE)), rows)


def score_best_guesses(rows: pd.DataFrame, fixed_counts: bool = False) -> EstimateColumns:
    """Estimate each of `METRICS` on `rows` for the constant answer that is best on that metric.

    `rows` needs a true count above 0. `fixed_counts` is as in `Clusters.from_rows`.
    """
    counts, clusters = rows["count"].to_numpy(dtype=float), Clusters.from_rows(rows, fixed_counts)
    columns: EstimateColumns = {}
    for metric in METRICS:
        columns |= estimate_errors(np.full(len(rows), find_best_constant(counts, metric)), counts, clusters, [metric])
    return columns
