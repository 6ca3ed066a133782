"""The layouts of `report`: a row for each group and run, a pivot table for each run, and their CSV files."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import pandas as pd

from eval.metrics.core import INTERVALS, UNFLAGGED_METRICS, Metrics
from eval.metrics.paired import SIGNIFICANCE_LEVEL, get_significant_sign
from eval.reports.format import (
    Estimate,
    Header,
    Record,
    format_csv,
    format_metric_title,
    format_p_value,
    read_estimate,
    to_estimate_columns,
    to_records,
)
from eval.reports.group_scores import SHARE_CHANGED, GroupedTable
from eval.reports.tables import SIZE_HEADER, Block, Remark, Row, Table, highlight_best
from vlm_count.terminal import sanitize_text

METRICS_WITHOUT_INTERVALS = {*Metrics.model_fields, SHARE_CHANGED} - {*INTERVALS}
INTEGER_METRICS = ("layouts", "constant_guess", "largest reliable count")
RUN_HEADER = Header("run", metric="run")  # a custom column may also be named "run"
RUN_PIVOT = "model"  # the pivot that gives each run a column
HOLM_NOTE = "Holm p: the p-value of the paired change, corrected for the number of groups of one run and metric."
ARROWS = {-1: "↓", 0: "", 1: "↑"}  # by the sign of a significant change


@dataclass(frozen=True)
class GroupRecords:
    """The frame's records of one group of rows."""

    labels: dict[str, str]
    size: int
    records: dict[str, dict[Header, Record]] = field(default_factory=dict)  # by run, and by metric or change


@dataclass(frozen=True)
class Pivot:
    """One metric or change, with a column for each value of the pivot."""

    run: str | None  # None if the columns are the runs
    header: Header
    labels: list[str]  # the columns that identify a row
    rows: list[Row]


def build_blocks(table: GroupedTable, with_method: bool) -> Iterator[Block]:
    """Yield `table` with one row per group and run, and its method if `with_method`."""
    rows: list[Row] = []
    has_run_column = table.has_run_column or not table.grouped_by
    for group in _split_groups(table):
        rows_by_run: dict[str, Row] = {}
        for run, records in group.records.items():
            name = [(RUN_HEADER, table.short_names[run])] if has_run_column else []
            size = (SIZE_HEADER, Estimate(group.size, digits=0))
            rows_by_run[run] = dict([*group.labels.items(), *name, size, *_iter_cells(records)])
        for header in next(iter(group.records.values())):
            if _is_score(header):
                candidates = [row for run, row in rows_by_run.items() if run in table.best_candidates]
                highlight_best(candidates, header, header.metric)
        rows += rows_by_run.values()
    title = table.title if has_run_column else f"{table.title}, answered by {table.frame['model'][0]}"
    notes = [*_describe_undefined_metrics(table), *([HOLM_NOTE] if table.frame["holm_p"].notna().any() else [])]
    notes += [*table.notes, *([table.method] if with_method else [])]
    yield Table(rows, len(table.grouped_by) + has_run_column, title, notes=notes, is_title_remark=table.is_only_table)


def _iter_cells(records: dict[Header, Record]) -> Iterator[tuple[Hashable, object]]:
    """Yield each metric's score followed by its changes, so that they share a part of a wide table."""
    metrics = [header.metric for header in records]
    for header in sorted(records, key=lambda header: metrics.index(header.metric)):
        yield header, _read_metric_estimate(records[header])
        if not _is_score(header):
            yield Header("Holm p", metric=header.title), format_p_value(records[header]["holm_p"])


def _describe_undefined_metrics(table: GroupedTable) -> list[str]:
    value_counts = table.frame.groupby("metric", sort=False)["value"].count()
    undefined = value_counts.index[value_counts == 0]
    return [f"No row defines {', '.join(undefined)}."] if len(undefined) else []


def format_tables_csv(tables: list[GroupedTable]) -> str:
    """Format `tables` as one CSV text, with one line per group and the runs side by side."""
    lines = []
    for table in tables:
        title, has_run_column = {"rows": table.title} if len(tables) > 1 else {}, table.has_run_column
        for group in _split_groups(table):
            numbers: dict[str, object] = {"n": group.size}
            for run, records in group.records.items():
                numbers |= _build_csv_cells(records, prefix=f"{run}: " if has_run_column else "")
            labels = {
                f"source_{name}" if name in numbers or name in title else name: label
                for name, label in group.labels.items()
            }
            lines.append({**title, **labels, **numbers})
    return format_csv(pd.DataFrame(lines))


def _build_csv_cells(records: dict[Header, Record], prefix: str) -> dict[str, object]:
    cells: dict[str, object] = {}
    for header, record in records.items():
        name = prefix + _to_ascii_title(header)
        cells[name] = _read_metric_estimate(record).value
        if header.metric not in METRICS_WITHOUT_INTERVALS:
            cells[f"{name} low"], cells[f"{name} high"] = record["low"], record["high"]
        if header.metric not in UNFLAGGED_METRICS:
            cells[f"{name} marks"] = record["marks"]
        if not _is_score(header):
            cells[f"{name} p"], cells[f"{name} holm_p"] = record["p"], record["holm_p"]
    return cells


def build_pivots(table: GroupedTable, pivot_columns: Sequence[str], changes: Sequence[str]) -> list[Pivot]:
    """Build one pivot table for each run and metric of `table`.

    Args:
        table: The numbers.
        pivot_columns: The grouping columns whose values become the columns. With none, the runs become the columns.
        changes: The references whose paired changes get a pivot table too.
    """
    labels = [name for name in table.grouped_by if name not in pivot_columns]
    reference = _find_pivot_reference(table, pivot_columns)
    cells: dict[tuple[str | None, Header], dict[tuple[str, ...], Row]] = {}
    columns: dict[Header, None] = {}
    for group in _split_groups(table):
        for run, records in group.records.items():
            values = dict.fromkeys(group.labels[name] for name in pivot_columns)
            column = Header(": ".join(values) if pivot_columns else table.short_names[run], metric="")
            columns[column] = None
            for header, record in records.items():
                if _is_score(header) or record["against"] in changes:
                    test = records.get(_get_header(header.metric, reference)) if _is_score(header) else record
                    sign = get_significant_sign(test["value"], test["holm_p"]) if test else 0
                    rows = cells.setdefault((run if pivot_columns else None, header), {})
                    row = rows.setdefault(tuple(group.labels[name] for name in labels), {})
                    row[column] = replace(_read_metric_estimate(record), stacked=True, suffix=ARROWS[sign])
    ordered = list(columns)
    if len(pivot_columns) == 1 and pd.api.types.is_any_real_numeric_dtype(
        table.frame[table.grouped_by[pivot_columns[0]]]
    ):
        ordered = [ordered[index] for index in pd.to_numeric([str(column) for column in ordered], "coerce").argsort()]
    return [
        Pivot(
            run,
            header,
            labels,
            [
                {**dict(zip(labels, key, strict=True)), **dict.fromkeys(ordered, Estimate(None)), **row}
                for key, row in rows.items()
            ],
        )
        for (run, header), rows in cells.items()
    ]


def _find_pivot_reference(table: GroupedTable, pivot_columns: Sequence[str]) -> str | None:
    return next((name for name, column in table.references.items() if column in pivot_columns), None)


def build_pivot_blocks(
    table: GroupedTable, pivot_columns: Sequence[str], changes: Sequence[str], with_method: bool
) -> Iterator[Block]:
    """Yield the `build_pivots` of `table`, `pivot_columns` and `changes`, and its method if `with_method`."""
    if table.is_only_table:
        yield Remark(sanitize_text(table.title))
    for pivot in build_pivots(table, pivot_columns, changes):
        if pivot.run is None and _is_score(pivot.header):
            _highlight_best_runs(table, pivot)
        title = format_metric_title(pivot.header.title) + ("" if table.is_only_table else f" on {table.title}")
        block = Table(pivot.rows, len(pivot.labels), f"{table.short_names[pivot.run]}: {title}" if pivot.run else title)
        reference = _find_pivot_reference(table, pivot_columns) if _is_score(pivot.header) else "0"
        if any(estimate.suffix for estimate in block.estimates):
            note = f"↑ is higher and ↓ is lower than {reference} (paired test, Holm's p under {SIGNIFICANCE_LEVEL:g})."
            block = replace(block, notes=[note])
        if not block.is_empty:
            yield block
    if notes := [*_describe_undefined_metrics(table), *table.notes, *([table.method] if with_method else [])]:
        yield "\n".join(map(sanitize_text, notes))


def _highlight_best_runs(table: GroupedTable, pivot: Pivot) -> None:
    columns = [Header(table.short_names[run], metric="") for run in table.best_candidates]
    for row in pivot.rows:
        candidates: dict[Hashable, Row] = {column: {pivot.header: row[column]} for column in columns}
        highlight_best(candidates.values(), pivot.header, pivot.header.metric)
        row |= {column: cells[pivot.header] for column, cells in candidates.items()}


def format_pivots_csv(pivots: list[tuple[GroupedTable, Pivot]]) -> str:
    """Format the `pivots` of their tables as one CSV text. Intervals and flags follow the values."""
    lines = []
    for table, pivot in pivots:
        for row in pivot.rows:
            parts = {header: to_estimate_columns(cell) for header, cell in row.items() if isinstance(cell, Estimate)}
            line: Row = {"rows": table.title, "run": pivot.run, "metric": _to_ascii_title(pivot.header)}
            line |= {table.grouped_by[name]: row[name] for name in pivot.labels}
            line |= {header: cells["value"] for header, cells in parts.items()}
            line |= {
                Header(f"{header} {part}", metric=part): cells[part]
                for header, cells in parts.items()
                for part in ("low", "high", "marks")
            }
            lines.append(line)
    return format_csv(pd.DataFrame(lines).rename(columns=str))


def _split_groups(table: GroupedTable) -> list[GroupRecords]:
    frame = table.frame
    label_columns = {name: [str(label) for label in frame[column]] for name, column in table.grouped_by.items()}
    groups: dict[tuple[str, ...], GroupRecords] = {}
    for index, record in enumerate(to_records(frame)):
        labels = {name: column[index] for name, column in label_columns.items()}
        group = groups.setdefault(tuple(labels.values()), GroupRecords(labels, record["n"]))
        group.records.setdefault(record["run"], {})[_get_header(record["metric"], record["against"])] = record
    return list(groups.values())


def _get_header(metric: str, against: str | None) -> Header:
    return Header(metric if pd.isna(against) else f"Δ{metric} vs {against}", metric=metric)


def _is_score(header: Header) -> bool:
    """Return whether `header` is that of a metric, and not of a change in one."""
    return header.title == header.metric


def _to_ascii_title(header: Header) -> str:
    return header.title.replace("Δ", "delta ")  # spreadsheets guess the encoding


def _read_metric_estimate(record: Record) -> Estimate:
    estimate = read_estimate(record, signed=pd.notna(record["against"]))
    if record["metric"] in INTEGER_METRICS and estimate.value is not None:
        return replace(estimate, value=int(estimate.value), digits=0)
    return estimate
