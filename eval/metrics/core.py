"""MRCE, accuracy and the other metrics of a predictions table, and the grouping of its rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from pydantic import BaseModel, PositiveInt

from dataset_builder.conditions import BASELINE
from eval.metrics.flags import (
    ERROR_CAP,
    MIN_ANSWER_RATE,
    FlagInputs,
    Flags,
    compute_flags,
    compute_largest_fraction,
    is_outlier,
    is_small_sample,
)
from eval.scoring.parser import FROM_FOLLOW_UP, Status, find_missing_follow_ups
from eval.stats.clusters import Clusters, ClusterSums
from eval.stats.intervals import Interval, compute_beta_interval, compute_gamma_interval, compute_t_interval

SCORER_VERSION = 4
MEASURED_COLUMNS = ("layout_id", "count", "prediction", "status", "example_number", "read_from", "follow_up")
RowScores = dict[str, np.ndarray]
INTERVALS: dict[str, Callable[[ClusterSums], Interval | None]] = {
    "mrce": compute_gamma_interval,
    "capped_mrce": partial(compute_beta_interval, is_binary=False),
    "accuracy": compute_beta_interval,
    "mae": partial(compute_t_interval, limits=(0, math.inf)),
    "bias": compute_t_interval,
}
# The unbounded metrics, each with the field that holds the largest outlier's fraction of it.
OUTLIER_FRACTION_FIELDS = {
    "mrce": "wild_share_of_mrce",
    "mrce_without_follow_ups": "wild_share_of_mrce",
    "mrce_answered": "wild_share_of_mrce_answered",
    "mae": "wild_share_of_mae",
    "bias": "wild_share_of_mae",
}
UNCAPPED_METRICS = ("mrce", "expected_mrce")  # whose intervals are too narrow on a small sample
UNFLAGGED_METRICS = (
    *("n", "layouts", "answer_rate", "cut_off_rate", "refusal_rate", "follow_up_rate", "unasked_rate"),
    *("constant_guess", "constant_guess_mrce", "constant_guess_capped_mrce", "constant_guess_accuracy"),
)
MAX_GROUPS = 200  # of a breakdown that the user did not request


class Metrics(BaseModel, frozen=True, allow_inf_nan=False):
    """The metrics of a set of rows, as `run.json` stores them. A metric is None if no row defines it."""

    n: PositiveInt
    layouts: int
    mrce: float | None
    mrce_interval: Interval | None
    capped_mrce: float | None
    capped_mrce_interval: Interval | None
    accuracy: float
    accuracy_interval: Interval | None
    mae: float | None
    mae_interval: Interval | None
    bias: float | None
    bias_interval: Interval | None
    median_relative_error: float | None
    answer_rate: float
    cut_off_rate: float
    refusal_rate: float
    follow_up_rate: float  # of rows whose count came from a follow-up
    unasked_rate: float  # of rows with no count and no follow-up
    mrce_without_follow_ups: float | None
    mrce_answered: float | None
    anchor_rate: float | None
    constant_guess: int | None
    constant_guess_mrce: float | None
    constant_guess_capped_mrce: float | None
    constant_guess_accuracy: float | None
    wild_share_of_mrce: float
    wild_share_of_mrce_answered: float
    wild_share_of_mae: float
    small_sample: bool

    @property
    def can_be_ranked(self) -> bool:
        """Return whether the answer rate is at least `MIN_ANSWER_RATE`."""
        return self.answer_rate >= MIN_ANSWER_RATE

    def get_flag_inputs(self, metric: str | None = None) -> FlagInputs:
        """Return the flag inputs of `metric`, or with None those of any bounded statistic on these rows."""
        outlier_fraction = getattr(self, OUTLIER_FRACTION_FIELDS[metric]) if metric in OUTLIER_FRACTION_FIELDS else 0.0
        return FlagInputs(
            self.answer_rate, outlier_fraction, self.unasked_rate, self.small_sample and metric in UNCAPPED_METRICS
        )

    def get_flags(self, metric: str | None = None) -> Flags:
        """Return the flags of `metric`, or with None those of any bounded statistic on these rows."""
        return () if metric in UNFLAGGED_METRICS else compute_flags(self.get_flag_inputs(metric))


def compute_relative_errors(predictions: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return |`predictions` − `counts`| / `counts`: 1 for a NaN prediction, and NaN for a true count of 0."""
    return np.abs(np.nan_to_num(predictions) - counts) / np.where(counts > 0, counts, np.nan)


def mrce(predictions: Sequence[float | None] | np.ndarray, counts: Sequence[float] | np.ndarray) -> float | None:
    """Compute the mean relative count error, |predicted − true| / true, over the rows whose true count is above 0.

    Args:
        predictions: The predicted counts. None or NaN is a missing answer, which has an error of 1.
        counts: The true counts.

    Returns:
        The mean error, or None if no true count is above 0.
    """
    errors = compute_relative_errors(np.asarray(predictions, dtype=float), np.asarray(counts, dtype=float))
    return compute_nan_mean(errors)


def find_best_constant(counts: np.ndarray, metric: str = "mrce") -> int | None:
    """Return the constant answer with the best `metric` on `counts`, or None if no count is above 0.

    For MRCE it is the median of `counts`, weighted by 1 / count. For the others, each of `counts` is tried.
    """
    positive = counts[counts > 0]
    if not len(positive):
        return None
    if metric == "mrce":
        return int(np.quantile(positive, 0.5, weights=1 / positive, method="inverted_cdf"))
    guesses = np.unique(counts)
    means = [np.nanmean(score_predictions(np.full(len(counts), float(guess)), counts)[metric]) for guess in guesses]
    return int(guesses[np.argmax(means) if metric == "accuracy" else np.argmin(means)])


def to_float_array(column: pd.Series) -> np.ndarray:
    """Convert `column` to floats, with NaN for missing values."""
    return column.to_numpy(dtype=float, na_value=np.nan)


def compute_row_scores(rows: pd.DataFrame) -> RowScores:
    """Return `score_predictions` of `rows`, with each row's true count and whether it lacks a follow-up."""
    counts = to_float_array(rows["count"])
    return score_predictions(to_float_array(rows["prediction"]), counts) | {
        "count": counts,
        "missing_follow_up": to_float_array(find_missing_follow_ups(rows)),
    }


def score_predictions(predictions: np.ndarray, counts: np.ndarray) -> RowScores:
    """Score `predictions` against `counts`.

    Return each row's term of every metric that is an unweighted mean, NaN where it is undefined, and `is_outlier`.
    """
    errors, absolute_errors = compute_relative_errors(predictions, counts), np.abs(predictions - counts)
    return {
        "mrce": errors,
        "capped_mrce": np.minimum(errors, ERROR_CAP),
        "accuracy": (predictions == counts).astype(float),
        "mae": absolute_errors,
        "bias": predictions - counts,
        "answer_rate": (~np.isnan(predictions)).astype(float),
        "is_outlier": is_outlier(absolute_errors, counts).astype(float),
    }


def compute_outlier_fraction(parts: np.ndarray, scores: RowScores) -> float:
    """Return the largest fraction of the per-row `parts` that comes from a row which `scores` flags as an outlier."""
    return compute_largest_fraction(parts[(scores["is_outlier"] > 0) & ~np.isnan(parts)], np.nansum(np.abs(parts)))


def compute_flag_inputs(scores: RowScores, metric: str, small_sample: bool) -> FlagInputs:
    """Return the flag inputs of `metric` on `scores`. `small_sample` is the result of `is_small_sample`."""
    outlier_fraction = compute_outlier_fraction(scores[metric], scores) if metric in OUTLIER_FRACTION_FIELDS else 0.0
    return FlagInputs(
        scores["answer_rate"].mean(),
        outlier_fraction,
        scores["missing_follow_up"].mean(),
        small_sample and metric in UNCAPPED_METRICS,
    )


def compute_metrics(rows: pd.DataFrame, fixed_counts: bool = False) -> Metrics:
    """Compute all metrics of `rows`, which has `MEASURED_COLUMNS`. `fixed_counts` is as in `Clusters.from_rows`."""
    predictions, counts, examples = (to_float_array(rows[name]) for name in ("prediction", "count", "example_number"))
    scores, clusters = score_predictions(predictions, counts), Clusters.from_rows(rows, fixed_counts)
    is_answered = ~np.isnan(predictions)
    answered_errors = np.where(is_answered, scores["mrce"], np.nan)
    is_followed_up = (
        (rows["read_from"] == FROM_FOLLOW_UP).to_numpy() if "read_from" in rows else np.zeros(len(rows), bool)
    )
    means: dict[str, Any] = {}
    for name, compute_interval in INTERVALS.items():
        means |= {
            name: compute_nan_mean(scores[name]),
            f"{name}_interval": compute_interval(clusters.sum_scores(scores[name])),
        }
    return Metrics(
        n=len(rows),
        layouts=clusters.cluster_indices.max() + 1,
        **means,
        median_relative_error=float(np.nanmedian(scores["mrce"])) if counts.any() else None,
        answer_rate=is_answered.mean(),
        cut_off_rate=(rows["status"] == Status.CUT_OFF).mean(),
        refusal_rate=(rows["status"] == Status.REFUSED).mean(),
        follow_up_rate=is_followed_up.mean(),
        unasked_rate=find_missing_follow_ups(rows).mean(),
        mrce_without_follow_ups=mrce(np.where(is_followed_up, np.nan, predictions), counts),
        mrce_answered=compute_nan_mean(answered_errors),
        anchor_rate=compute_nan_mean(
            (predictions == examples)[is_answered & (predictions != counts) & ~np.isnan(examples)]
        ),
        **_score_constant_guess(counts),
        wild_share_of_mrce=compute_outlier_fraction(scores["mrce"], scores),
        wild_share_of_mrce_answered=compute_outlier_fraction(answered_errors, scores),
        wild_share_of_mae=compute_outlier_fraction(scores["mae"], scores),
        small_sample=not fixed_counts and is_small_sample(counts, clusters),
    )


def _score_constant_guess(counts: np.ndarray) -> dict[str, Any]:
    guess = find_best_constant(counts)
    scores = score_predictions(np.full(len(counts), float(guess)), counts) if guess else None
    return {"constant_guess": guess} | {
        f"constant_guess_{name}": compute_nan_mean(scores[name]) if scores else None
        for name in ("mrce", "capped_mrce", "accuracy")
    }


def compute_nan_mean(values: np.ndarray) -> float | None:
    """Return the mean of the `values` that are not NaN, or None if there are none."""
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else None


def order_metrics(names: Sequence[str], small_sample: bool) -> list[str]:
    """Return the metric `names` in display order: with `small_sample`, "capped_mrce" moves in front of "mrce"."""
    ordered = list(names)
    if small_sample and {"mrce", "capped_mrce"} <= set(ordered):
        ordered.remove("capped_mrce")
        ordered.insert(ordered.index("mrce"), "capped_mrce")
    return ordered


def resolve_group_columns(columns: Sequence[str]) -> list[str]:
    """Return `columns` with "factor" before "level", because the level "red" occurs under several factors."""
    return list(dict.fromkeys(key for name in columns for key in (("factor", name) if name == "level" else (name,))))


def iter_groups(
    rows: pd.DataFrame, columns: Sequence[str], max_groups: int | None = None
) -> Iterator[tuple[dict[str, str], pd.DataFrame]]:
    """Yield each group's key and its `rows`. `columns` and `max_groups` are as in `iter_group_indices`."""
    for key, indices in iter_group_indices(rows, columns, max_groups):
        yield key, rows.iloc[indices]


def iter_group_indices(
    rows: pd.DataFrame, columns: Sequence[str], max_groups: int | None = None
) -> Iterator[tuple[dict[str, str], np.ndarray]]:
    """Group `rows` by `columns`, and yield each group's key and row indices.

    Numeric keys are in ascending order, and others in dataset order. With more than `max_groups` groups, the baseline
    and the largest groups are kept, and the rest are merged into a last group.
    """
    if not columns:
        yield {}, np.arange(len(rows))
        return
    keys = resolve_group_columns(columns)

    def get_sort_keys(name: str) -> Any:
        values = pd.factorize(rows[name], sort=pd.api.types.is_numeric_dtype(rows[name]))[0]
        # Custom buckets can have equal minimum counts, so `values` breaks the tie.
        return [rows["count"].groupby(values).transform("min"), values] if name == "count_bucket" else [values]

    group_indices = rows.groupby([part for name in keys for part in get_sort_keys(name)]).ngroup().to_numpy()
    sizes = np.bincount(group_indices)
    order, ends = np.argsort(group_indices, kind="stable"), np.cumsum(sizes)
    starts = ends - sizes
    labels = rows[keys].iloc[order[starts]]
    kept_groups = np.arange(len(sizes))
    if max_groups is not None and len(sizes) > max_groups:
        is_baseline = (labels == BASELINE).all(axis="columns").to_numpy(dtype=bool)
        kept_groups = np.sort(np.lexsort((-sizes, ~is_baseline))[: max_groups - 1])
    for group, label in zip(kept_groups, labels.iloc[kept_groups].itertuples(index=False), strict=True):
        yield dict(zip(keys, map(str, label), strict=True)), order[starts[group] : ends[group]]
    if other_count := len(sizes) - len(kept_groups):
        yield dict.fromkeys(keys, f"({other_count:,} others)"), np.flatnonzero(~np.isin(group_indices, kept_groups))
