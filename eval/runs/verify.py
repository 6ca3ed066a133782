"""`rescore --check`: whether a run's scores follow from its replies, and its rows are the dataset's."""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from dataset_builder.build import build_dataset
from eval.config import RowSettings
from eval.data.loader import SampleSet, load_samples
from eval.metrics.core import SCORER_VERSION
from eval.runs.hub import WITHHELD, anonymize_ids, redact_questions
from eval.runs.preflight import select_preflight_samples
from eval.runs.schema import ROW_RULES_VERSION, OutdatedRun, RowSelection, compute_run_id
from eval.runs.store import (
    SHARED_COLUMNS,
    Paths,
    RunFile,
    find_run_files,
    read_stored_predictions,
    rescore_predictions,
    resolve_parser,
)
from eval.scoring.parser import Parser
from vlm_count.errors import UserError
from vlm_count.hashing import compute_digest


def check_runs(runs: Paths, dataset: str | None = None, parser: Any = None) -> dict[Path, list[str]]:
    """Verify that runs' stored scores follow from their replies, and that their rows are the dataset's.

    Args:
        runs: Runs, or directories that hold them. Their files are checked as stored, with no migration.
        dataset: The dataset to compare the rows with. Default: generate it again from each run's seed.
        parser: The custom parser that read the runs, if any, as `rescore_run` takes it.

    Returns:
        The discrepancies of each run by directory. The list of a verified run is empty.
    """
    discrepancies = {}
    sample_sets: dict[str, SampleSet] = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        for directory, run in find_run_files(runs).items():
            if (key := run.dataset.model_dump_json()) not in sample_sets:
                location = dataset or _rebuild_dataset(run.dataset, Path(temporary_directory))
                sample_sets[key] = _load_expected_samples(run.dataset, str(location))
            table = read_stored_predictions(directory, run)
            samples = select_preflight_samples(sample_sets[key]) if run.broken else sample_sets[key]
            discrepancies[directory] = [
                *_check_run(run, table, resolve_parser(directory, run, parser)),
                *_check_rows(run.dataset, table, samples),
            ]
    return discrepancies


def _rebuild_dataset(selection: RowSelection, parent_directory: Path) -> str:
    build = selection.build
    if build is None or build.seed is None:
        raise UserError(f"The dataset {selection.source!r} cannot be drawn again. Name it with --dataset.")
    directory = parent_directory / compute_digest(build.model_dump())
    if not directory.exists():
        design = build.read_design()
        configs = [] if design else [build.config]
        build_dataset(directory, configs, build.seed, build.layouts_per_count, splits=build.split, design=design)
    return str(directory)


def _load_expected_samples(selection: RowSelection, dataset: str) -> SampleSet:
    if WITHHELD in selection.filters:
        raise UserError("A run whose filters were withheld cannot be checked. Push it with --include-private.")
    if WITHHELD in (selection.group_pattern, *selection.class_names):
        raise UserError(
            "A run whose --class-name or --group-pattern was withheld cannot be checked. Push it with "
            "--include-private."
        )
    options = selection.model_dump(include=set(RowSettings.model_fields))
    return load_samples(RowSettings(dataset=dataset, **options))


def _check_run(run: RunFile, table: pd.DataFrame, parser: Parser) -> Iterator[str]:
    if run.run_id != compute_run_id(run.setup, run.dataset, run.reweight, run.sources):
        yield "its id does not follow from its settings"
    yield from (discrepancies := list(_check_scores(run, table, parser)))
    if run.scorer_version > SCORER_VERSION or (discrepancies and run.scorer_version < SCORER_VERSION):
        yield f"it was read by scorer version {run.scorer_version}, and this is {SCORER_VERSION}"


def _check_scores(run: RunFile, table: pd.DataFrame, parser: Parser) -> Iterator[str]:
    rescored_run, rows = rescore_predictions(run, table, parser)
    for column in ("prediction", "status"):
        if not rows[column].equals(table[column]):
            yield f"its {column} column does not follow from its replies"
    is_outdated = isinstance(run, OutdatedRun)
    claimed = run.model_dump(mode="json", exclude={"scorer_version"}, exclude_unset=is_outdated)
    for name, expected in rescored_run.model_dump(mode="json").items():
        if name in claimed and not _is_consistent(claimed[name], expected, is_outdated):
            yield f"its {name} do not follow from its replies"


def _check_rows(claimed: RowSelection, table: pd.DataFrame, samples: SampleSet) -> Iterator[str]:
    expected = samples.rows
    if claimed.build is None and claimed.rules_version < ROW_RULES_VERSION:
        expected = expected[["count", "image_id"]]  # the same table gave other questions and columns under those rules
    elif (claimed.fingerprint, claimed.whole) != (samples.fingerprint, samples.is_complete):
        yield "its fingerprint is not that of the dataset's rows"
    if claimed.withheld and claimed.build is None:
        redacted_columns = {**anonymize_ids(samples.rows), "question": redact_questions(claimed, samples.rows)}
        expected = expected.assign(**redacted_columns)[expected.columns.intersection(SHARED_COLUMNS)]
    for name, cells in expected.items():
        if name not in table or list(map(str, table[name].tolist())) != list(map(str, cells.tolist())):
            yield f"its {name} column is not the dataset's"


def _is_consistent(claimed: Any, expected: Any, is_outdated: bool) -> bool:
    """Ignore the last digits, which vary by machine. An earlier scorer stored fewer scores, and other intervals."""
    if isinstance(claimed, dict) and isinstance(expected, dict):
        keys = [key for key in claimed if not key.endswith("interval")] if is_outdated else [*claimed, *expected]
        return all(
            key in claimed and key in expected and _is_consistent(claimed[key], expected[key], is_outdated)
            for key in keys
        )
    if isinstance(claimed, list) and isinstance(expected, list):
        return len(claimed) == len(expected) and all(
            _is_consistent(*pair, is_outdated) for pair in zip(claimed, expected, strict=True)
        )
    if isinstance(claimed, float) and isinstance(expected, float):
        return math.isclose(claimed, expected, abs_tol=1e-9)
    return bool(claimed == expected)
