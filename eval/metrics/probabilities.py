"""Metrics of a model's probabilities over the counts, which can change even where its reply does not."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from pydantic import BaseModel

from eval.metrics.core import RowScores, compute_relative_errors, compute_row_scores, to_float_array
from eval.stats.clusters import MIN_CLUSTER_COUNT, Clusters, ClusterSums
from eval.stats.intervals import (
    TAIL_PROBABILITY,
    Interval,
    compute_beta_interval,
    compute_gamma_interval,
    compute_t_interval,
)

PROBABILITIES = "count_probabilities"  # a row's list, whose entry k is P(count = k)
RESAMPLE_COUNT = 500
CONFIDENCE_BIN_COUNT = 10

# These are means of per-row scores, so they can be paired.
PROBABILITY_INTERVALS: dict[str, Callable[[ClusterSums], Interval | None]] = {
    "count_mass": partial(compute_beta_interval, is_binary=False),
    "true_probability": partial(compute_beta_interval, is_binary=False),
    "expected_count": compute_t_interval,
    "expected_mrce": compute_gamma_interval,
}


class Statistic(BaseModel, frozen=True, allow_inf_nan=False):
    """A value with its 95% confidence interval."""

    value: float | None
    interval: Interval | None


class ProbabilitySummary(BaseModel, frozen=True):
    """The probability metrics that `run.json` stores."""

    n: int  # the rows that have probabilities
    statistics: dict[str, Statistic]


def compute_probability_scores(rows: pd.DataFrame) -> RowScores:
    """Score the count probabilities of `rows`.

    A row without probabilities scores NaN, except in "expected_mrce", where it is a missing answer with an error of 1.
    """
    counts = to_float_array(rows["count"])
    has_probabilities = (
        rows[PROBABILITIES].notna().to_numpy() if PROBABILITIES in rows else np.zeros(len(rows), dtype=bool)
    )
    width = len(rows[PROBABILITIES][has_probabilities].iloc[0]) if has_probabilities.any() else 1
    table = np.full((len(rows), width), np.nan)  # [rows, counts]
    if has_probabilities.any():
        table[has_probabilities] = np.stack(rows[PROBABILITIES][has_probabilities])
    mass = table.sum(axis=1)
    renormalised = table / np.where(mass > 0, mass, np.nan)[:, None]
    expected = renormalised @ np.arange(table.shape[1])
    true_probabilities = table[np.arange(len(rows)), counts.clip(max=table.shape[1] - 1).astype(int)]
    return {
        "count_mass": mass.clip(max=1),
        "true_probability": np.where(counts < table.shape[1], true_probabilities, np.nan),
        "expected_count": expected,
        "expected_mrce": compute_relative_errors(expected, counts)
        if PROBABILITIES in rows
        else np.full(len(rows), np.nan),
        "confidence": renormalised.max(axis=1),
        "likeliest_is_true": (np.nan_to_num(table).argmax(axis=1) == counts).astype(float),
    }


def compute_all_row_scores(rows: pd.DataFrame) -> RowScores:
    """Return the reply scores and the probability scores of `rows`."""
    return compute_row_scores(rows) | compute_probability_scores(rows)


def summarise_probabilities(rows: pd.DataFrame, fixed_counts: bool) -> ProbabilitySummary | None:
    """Summarise the probabilities of `rows`, if it has any. `fixed_counts` is as in `Clusters.from_rows`."""
    if PROBABILITIES not in rows:
        return None
    scores, clusters, statistics = compute_probability_scores(rows), Clusters.from_rows(rows, fixed_counts), {}
    for name, compute_interval in PROBABILITY_INTERVALS.items():
        sums = clusters.sum_scores(scores[name])
        statistics[name] = Statistic(value=sums.mean, interval=compute_interval(sums))
    has_probabilities = ~np.isnan(scores["expected_count"])
    cluster_indices = clusters.cluster_indices[has_probabilities]
    dense_ranks = (
        np.unique(values[has_probabilities], return_inverse=True)[1]
        for values in (scores["expected_count"], to_float_array(rows["count"]))
    )
    statistics["rank_correlation"] = _bootstrap_statistic(partial(_compute_spearman, *dense_ranks), cluster_indices)
    calibration = partial(
        _compute_calibration_error,
        scores["confidence"][has_probabilities],
        scores["likeliest_is_true"][has_probabilities],
    )
    statistics["calibration_error"] = _bootstrap_statistic(calibration, cluster_indices)
    return ProbabilitySummary(n=int(has_probabilities.sum()), statistics=statistics)


def _compute_spearman(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> float:
    """Return Spearman's correlation of the dense ranks `first` and `second`, with each row repeated `weights` times."""
    centred = []
    for dense_ranks in (first, second):
        sizes = np.bincount(dense_ranks, weights)
        centred.append((sizes.cumsum() - sizes / 2 - weights.sum() / 2)[dense_ranks])
    norm = np.sqrt((weights @ centred[0] ** 2) * (weights @ centred[1] ** 2))
    return float(weights @ (centred[0] * centred[1]) / norm) if norm else np.nan


def _compute_calibration_error(confidence: np.ndarray, is_true: np.ndarray, weights: np.ndarray) -> float:
    bins = (confidence * CONFIDENCE_BIN_COUNT).astype(int).clip(max=CONFIDENCE_BIN_COUNT - 1)
    return float(np.abs(np.bincount(bins, weights * (confidence - is_true))).sum() / weights.sum())


def _bootstrap_statistic(statistic: Callable[[np.ndarray], float], cluster_indices: np.ndarray) -> Statistic:
    """Evaluate `statistic`, a function of row weights, with a percentile bootstrap interval over clusters."""
    cluster_indices, clusters = pd.factorize(cluster_indices)
    if not len(clusters) or np.isnan(value := statistic(np.ones(len(cluster_indices)))):
        return Statistic(value=None, interval=None)
    if len(clusters) < MIN_CLUSTER_COUNT:
        return Statistic(value=value, interval=None)
    random = np.random.RandomState(0)  # its stream is fixed across NumPy versions, so results are reproducible
    draws = (
        np.bincount(random.randint(len(clusters), size=len(clusters)), minlength=len(clusters))
        for _ in range(RESAMPLE_COUNT)
    )
    low, high = np.nanquantile(
        [statistic(weights[cluster_indices]) for weights in draws], [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY]
    )
    return Statistic(value=value, interval=(low, high))
