"""The scores that `run.json` stores: metrics, breakdowns, totals and the attention summary.

The totals let paired comparisons and plots by count work without the predictions.
"""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel, model_validator

from eval.metrics.config_metrics import Measure, compute_config_measures
from eval.metrics.core import (
    MAX_GROUPS,
    MEASURED_COLUMNS,
    Metrics,
    compute_metrics,
    compute_row_scores,
    iter_groups,
    resolve_group_columns,
    to_float_array,
)
from eval.metrics.flags import Flags
from eval.metrics.probabilities import PROBABILITIES, ProbabilitySummary, summarise_probabilities
from eval.scoring.parser import PARSED_COLUMNS
from eval.stats.clusters import Clusters, assign_random_blocks

MAX_LAYOUTS = 20_000
MAX_COUNTS = 1_000
MAX_LAYOUT_ID_LENGTH = 100
MAXIMUM_FIELDS = ("worst_error", "largest_answer")  # the fields that are not sums
RECORDED_SHARES = ("image", "objects", "objects_by_area", "question")  # the columns of the recorder's array
SHARES_RECORDER = "attention_shares"
SHARES = (*RECORDED_SHARES, "rest")
ATTENTION_BREAKDOWNS = ("factor", "level", "prompt_level", "count")
Shares = dict[str, float | None]
BREAKDOWNS = ("factor", "level", "count_bucket", "prompt_level")
NON_BREAKDOWN_COLUMNS = (
    *("id", "source_id", "layout_id", "image_id", "run_id", "model", "reweight", "file_name", "question", "count"),
    *("reply", *PARSED_COLUMNS),
)
MAX_CUSTOM_GROUPS = 2_000  # over all custom columns


class Totals(BaseModel, frozen=True, allow_inf_nan=False):
    """Sums of row scores, with one entry per group of rows."""

    count: list[float]  # the mean
    rows: list[int]
    error_rows: list[int]  # those with a true count above 0
    relative_error: list[float]
    capped_error: list[float]
    worst_error: list[float]
    correct: list[int]
    answered: list[int]
    predicted: list[float]
    largest_answer: list[float]
    unasked: list[int] | None = None  # rows with no count and no follow-up; absent if there are none

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if not self.rows or any(len(values) != len(self.rows) for _, values in self if values is not None):
            raise ValueError("its lists differ in length or are empty")
        return self

    def aggregate_by_count(self) -> pd.DataFrame:
        """Return the totals indexed by true count, with one column per stored field."""
        table = pd.DataFrame({name: values for name, values in self if values is not None and name != "layout_id"})
        return _aggregate_totals(table.drop(columns="count"), table["count"].to_numpy())


class LayoutTotals(Totals, frozen=True):
    """Totals with one entry per layout, or per block of layouts."""

    layout_id: list[str]


def compute_layout_totals(rows: pd.DataFrame) -> LayoutTotals:
    """Sum `rows` by layout, or by block above `MAX_LAYOUTS` layouts. Runs on equal rows get equal blocks."""
    group_indices, names = pd.factorize(rows["layout_id"], sort=True, use_na_sentinel=False)
    if len(names) > MAX_LAYOUTS:
        group_indices = assign_random_blocks(len(names), MAX_LAYOUTS)[group_indices]
        names = [f"block-{number}" for number in range(MAX_LAYOUTS)]
    return LayoutTotals(
        layout_id=[str(name)[-MAX_LAYOUT_ID_LENGTH:] for name in names], **_compute_totals(rows, group_indices)
    )


def compute_count_totals(rows: pd.DataFrame) -> Totals | None:
    """Sum `rows` by true count, or by range of counts above `MAX_COUNTS` counts.

    Return None if the layout totals determine the result.
    """
    group_indices, counts = pd.factorize(rows["count"], sort=True)
    counts_per_layout = pd.Series(group_indices).groupby(Clusters.from_rows(rows).cluster_indices).nunique()
    if len(counts) <= MAX_COUNTS and len(counts_per_layout) <= MAX_LAYOUTS and counts_per_layout.max() == 1:
        return None
    return Totals(**_compute_totals(rows, group_indices * min(len(counts), MAX_COUNTS) // len(counts)))


def _compute_totals(rows: pd.DataFrame, group_indices: np.ndarray) -> dict[str, Any]:
    scores, predictions = compute_row_scores(rows), to_float_array(rows["prediction"])
    parts = {
        "count": to_float_array(rows["count"]),
        "rows": 1,
        "error_rows": ~np.isnan(scores["mrce"]),
        "relative_error": scores["mrce"],
        "capped_error": scores["capped_mrce"],
        "worst_error": scores["mrce"],
        "correct": scores["accuracy"],
        "answered": scores["answer_rate"],
        "predicted": predictions,
        "largest_answer": predictions,
    }
    if scores["missing_follow_up"].any():
        parts["unasked"] = scores["missing_follow_up"]
    totals = _aggregate_totals(pd.DataFrame(parts).fillna(0), group_indices)
    totals["count"] /= totals["rows"]
    return dict(totals.to_dict("list"))


def _aggregate_totals(table: pd.DataFrame, keys: np.ndarray) -> pd.DataFrame:
    max_columns = table.columns.intersection(MAXIMUM_FIELDS)
    return table.drop(columns=max_columns).groupby(keys).sum().join(table[max_columns].groupby(keys).max())


class ShareGroup(BaseModel, frozen=True, allow_inf_nan=False):
    """The mean attention fractions of one group of rows."""

    key: dict[str, str]
    n: int
    shares: Shares  # means over rows and layers
    error_correlation: Shares  # of each share with the relative error, among rows of equal count


class AttentionSummary(BaseModel, frozen=True, allow_inf_nan=False):
    """The attention fractions of the answer position: overall, by layer and by group."""

    overall: ShareGroup
    by_layer: dict[str, list[float | None]]
    breakdowns: dict[str, list[ShareGroup]]


def get_attention_column(target: str) -> str:
    """Return the predictions column for the attention on `target`, one of `SHARES`."""
    return f"attention_{target}"


SHARE_COLUMNS = tuple(map(get_attention_column, SHARES))


def build_attention_columns(shares: np.ndarray | None) -> dict[str, list[float | None] | None]:
    """Return one row's attention cells from its [layers, RECORDED_SHARES] `shares` at the answer position."""
    if shares is None:
        return dict.fromkeys(SHARE_COLUMNS)
    cells = dict(zip(RECORDED_SHARES, shares.astype(float).T, strict=True))
    cells["rest"] = np.clip(1 - cells["image"] - cells["question"], 0, 1)
    return {get_attention_column(name): _to_optional_floats(values.round(6)) for name, values in cells.items()}


def compute_mean_attention(rows: pd.DataFrame, name: str) -> np.ndarray:
    """Return the mean over layers of the column `name` of `rows`, or NaN for a row without a recording."""
    means = np.full(len(rows), np.nan)
    if name in rows and (recorded := _find_recorded_rows(rows)).any():
        means[recorded] = _stack_layers(rows[recorded], name).mean(axis="columns")
    return means


def _find_recorded_rows(rows: pd.DataFrame) -> np.ndarray:
    return (rows[get_attention_column("image")].notna() & rows["prediction"].notna()).to_numpy()


def _stack_layers(rows: pd.DataFrame, name: str) -> pd.DataFrame:
    return pd.DataFrame(np.stack(rows[name]).astype(float), rows.index)


def summarise_attention(rows: pd.DataFrame) -> AttentionSummary | None:
    """Summarise the attention of the answered `rows`, or return None if none was recorded."""
    if get_attention_column("image") not in rows:
        return None
    rows = rows[_find_recorded_rows(rows)]
    if rows.empty:
        return None
    layers = {name: _stack_layers(rows, get_attention_column(name)) for name in SHARES}
    means = pd.DataFrame({name: table.mean(axis="columns") for name, table in layers.items()})
    errors = pd.Series(compute_row_scores(rows)["mrce"], rows.index)

    def summarise_group(key: dict[str, str], members: pd.DataFrame) -> ShareGroup:
        shares = means.loc[members.index]
        correlations = _correlate_with_error(shares, errors[members.index], members["count"])
        return ShareGroup(
            key=key,
            n=len(members),
            shares=_key_by_target(shares.mean()),
            error_correlation=_key_by_target(correlations),
        )

    return AttentionSummary(
        overall=summarise_group({}, rows),
        by_layer={name: _to_optional_floats(table.mean()) for name, table in layers.items()},
        breakdowns={
            name: [summarise_group(*pair) for pair in iter_groups(rows, [name], MAX_GROUPS)]
            for name in ATTENTION_BREAKDOWNS
        },
    )


def _correlate_with_error(shares: pd.DataFrame, errors: pd.Series, counts: pd.Series) -> pd.Series:
    """Correlate `shares` with `errors` within equal `counts`, because both vary with the count."""
    table = shares.assign(error=errors)[errors.notna()]
    table = table - table.groupby(counts).transform("mean")
    varying = table.columns[table.std() > 1e-5]  # `balance` pins the image's share, up to rounding
    is_defined = len(table) - counts[table.index].nunique() >= 3 and "error" in varying
    return (table[varying].corr()["error"] if is_defined else pd.Series(dtype=float)).reindex(SHARES)


def _key_by_target(values: pd.Series) -> Shares:
    return dict(zip(SHARES, _to_optional_floats(values), strict=True))


def _to_optional_floats(values: Iterable[float]) -> list[float | None]:
    return [None if np.isnan(value) else float(value) for value in values]


class Group(Metrics, frozen=True):
    """The metrics of one group of a breakdown."""

    key: dict[str, str]


class Scores(BaseModel, frozen=True):
    """All scores of a run."""

    metrics: Metrics
    breakdowns: dict[str, list[Group]]
    per_layout: LayoutTotals
    per_count: Totals | None = None  # only where it does not follow from `per_layout`
    measures: list[Measure]
    attention: AttentionSummary | None
    probabilities: ProbabilitySummary | None = None

    @model_validator(mode="after")
    def _check_breakdowns(self) -> Self:
        for name in {*BREAKDOWNS, *self.breakdowns}:
            if not self.breakdowns.get(name) or any(
                list(g.key) != resolve_group_columns([name]) for g in self.breakdowns[name]
            ):
                raise ValueError(f"the breakdown by {name} is missing or mislabelled")
        return self

    def __repr_args__(self) -> list[tuple[str | None, object]]:
        """Limit the repr to the names and main scores, because all fields would fill many screens."""
        names = [(name, value) for name, value in super().__repr_args__() if isinstance(value, str)]
        return [*names, *self.metrics.model_dump(include={"n", "mrce", "accuracy"}).items()]

    def aggregate_by_count(self) -> pd.DataFrame:
        """Return the run's totals indexed by true count."""
        return (self.per_count or self.per_layout).aggregate_by_count()

    def get_group_flags(self, key: dict[str, str]) -> Flags:
        """Return the flags of a bounded statistic on the group `key`, or on all rows if no breakdown has it."""
        groups = (group for name in key for group in self.breakdowns.get(name, []) if group.key == key)
        return next(groups, self.metrics).get_flags()


def summarise_scores(rows: pd.DataFrame, drawn_config: str | None = None) -> Scores:
    """Compute all scores of `rows`. `drawn_config` is the dataset config's name, or None for a custom dataset."""
    is_generated = drawn_config is not None

    def compute_breakdown(name: str) -> list[Group]:
        # Selecting rows copies every column, and the metrics read few.
        required_columns = rows[list(dict.fromkeys([*MEASURED_COLUMNS, *resolve_group_columns([name])]))]
        return [
            Group(key=key, **dict(compute_metrics(members, is_generated)))
            for key, members in iter_groups(required_columns, [name], MAX_GROUPS)
        ]

    return Scores(
        metrics=compute_metrics(rows, is_generated),
        breakdowns={
            name: compute_breakdown(name)
            for name in [*BREAKDOWNS, *([] if is_generated else _find_custom_group_columns(rows))]
        },
        per_layout=compute_layout_totals(rows),
        per_count=compute_count_totals(rows),
        measures=compute_config_measures(rows, drawn_config),
        attention=summarise_attention(rows),
        probabilities=summarise_probabilities(rows, is_generated),
    )


def _find_custom_group_columns(rows: pd.DataFrame) -> list[str]:
    """Return the custom columns that group rows, as opposed to identifying single rows."""
    custom_columns = [
        name for name in rows if name not in (*BREAKDOWNS, *NON_BREAKDOWN_COLUMNS, *SHARE_COLUMNS, PROBABILITIES)
    ]
    sizes = {name: rows[name].nunique(dropna=False) for name in sorted(custom_columns)}
    names = [name for name, size in sizes.items() if 1 < size <= MAX_GROUPS and (size < len(rows) or size <= 10)]
    while sum(sizes[name] for name in names) > MAX_CUSTOM_GROUPS:
        names.remove(max(names, key=sizes.__getitem__))
    return names
