"""What a results directory already holds for a run: its stored replies, and the model's earlier baselines."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from eval.metrics.probabilities import PROBABILITIES
from eval.metrics.summary import SHARE_COLUMNS
from eval.runs.checkpoint import Entry, iter_entries, remove_checkpoint
from eval.runs.schema import RunHeader
from eval.runs.store import RUN_FILE, list_model_runs, read_run_file, read_stored_predictions
from eval.scoring.parser import FOLLOW_UP_COLUMNS, Status
from vlm_count.errors import UserError
from vlm_count.files import write_atomically

HEADER_FILE = "started.json"
REQUIRED_REPLY_FIELDS = {"reply", "cut_off"}
OPTIONAL_REPLY_COLUMNS = (*FOLLOW_UP_COLUMNS, *SHARE_COLUMNS, PROBABILITIES)
MAX_DISPLAYED_VALUE_LENGTH = 40
ROW_SELECTION_FIELDS = {
    *("source", "config", "split", "columns", "class_names", "group_pattern", "filters", "limit"),
    *("instruction", "prompts"),
}


def write_header(directory: Path, header: RunHeader) -> None:
    """Write `header` to `directory`, so that later commands can identify the unfinished run."""
    with write_atomically(directory / HEADER_FILE) as file:
        file.write(header.model_dump_json(indent=1).encode())


def remove_resume_files(directory: Path) -> None:
    """Delete the checkpoint and the header of the finished run in `directory`."""
    remove_checkpoint(directory)
    (directory / HEADER_FILE).unlink(missing_ok=True)


def read_checkpoint_replies(directory: Path) -> dict[str, Entry]:
    """Return the most complete checkpoint entry of each row in `directory`, by row id."""
    entries: dict[str, Entry] = {}
    for entry in iter_entries(directory):
        if entry.keys() >= REQUIRED_REPLY_FIELDS:
            entries[entry["id"]] = max(entry, entries.get(entry["id"], entry), key=_rank_completeness)
    return entries


def _rank_completeness(entry: Entry) -> tuple[bool, bool, int]:
    """A row may be generated again to complete it, and the order of the files does not tell which entry is newer."""
    return entry.keys().isdisjoint({"refusal", "stopped_early"}), "follow_up" in entry, len(entry["reply"])


def read_stored_entries(directory: Path) -> dict[str, Entry]:
    """Return the replies in `directory` by row id, from both its predictions and its checkpoint.

    A finished run has a checkpoint too while it generates the follow-ups that it lacked.
    """
    entries = {}
    if (directory / RUN_FILE).is_file():
        with suppress(UserError):  # unreadable predictions are generated again
            run = read_run_file(directory)
            entries = {entry["id"]: entry for entry in _convert_to_entries(read_stored_predictions(directory, run))}
            if run.broken:
                for entry in entries.values():
                    entry["stopped_early"] = entry["cut_off"]
    return entries | read_checkpoint_replies(directory)


def _convert_to_entries(rows: pd.DataFrame) -> Iterator[Entry]:
    replies = rows[["id", "reply", *rows.columns.intersection(OPTIONAL_REPLY_COLUMNS)]]
    for row in replies.assign(cut_off=rows["status"] == Status.CUT_OFF).to_dict("records"):
        entry = {name: cell.tolist() if isinstance(cell, np.ndarray) else cell for name, cell in row.items()}
        yield {name: None if pd.isna(cell) is True else cell for name, cell in entry.items()}


def find_earlier_baselines(model_directory: Path, model: str) -> dict[Path, RunHeader]:
    """Return the baselines of `model` in `model_directory`: finished ones, then unfinished ones, each oldest first."""
    headers = {**list_model_runs(model_directory), **_find_unfinished_runs(model_directory)}
    return {directory: run for directory, run in headers.items() if run.model == model and run.role == "baseline"}


def _find_unfinished_runs(model_directory: Path) -> dict[Path, RunHeader]:
    headers = {}
    for path in sorted(model_directory.glob(f"*/{HEADER_FILE}"), key=lambda path: path.stat().st_mtime):
        with suppress(ValueError):
            headers[path.parent] = RunHeader.model_validate_json(path.read_bytes())
    return headers


def describe_nearest_run(directory: Path, header: RunHeader) -> str | None:
    """Describe how the most similar stored baseline differs from `header`, a new run in `directory`, if any exists."""
    baselines = find_earlier_baselines(directory.parent, header.model)
    differences = {
        path: _list_differences(baselines[path], header) for path in reversed(baselines) if path != directory
    }
    if not differences:
        return None
    nearest = min(differences, key=lambda path: len(differences[path]))
    is_finished = (nearest / RUN_FILE).is_file()
    state = "finished" if is_finished else f"stopped after {len(read_checkpoint_replies(nearest)):,} replies"
    return f"The nearest stored run, {nearest} ({state}), differs in: {'; '.join(differences[nearest])}."


def _list_differences(old: RunHeader, new: RunHeader) -> list[str]:
    differences = list(_describe_changes("", old.setup.model_dump(), new.setup.model_dump()))
    if old.dataset.fingerprint != new.dataset.fingerprint:
        selections = (header.dataset.model_dump(include=ROW_SELECTION_FIELDS) for header in (old, new))
        differences += list(_describe_changes("", *selections)) or ["the rows' images, questions or columns"]
    return differences + list(_describe_changes("the model that made masks", old.sources, new.sources))


def _describe_changes(name: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _describe_changes(f"{name} {key}".strip(), old.get(key), new.get(key))
    elif old != new:
        yield f"{name} ({str(old)[:MAX_DISPLAYED_VALUE_LENGTH]} → {str(new)[:MAX_DISPLAYED_VALUE_LENGTH]})"
