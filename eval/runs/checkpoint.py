"""The resume store: an append-only log of entries, each with an `id` and optional NumPy `arrays`.

Each writer appends JSON lines to a new `journal-*.jsonl` file, and arrays to a stream beside it. A truncated line is
therefore never appended to: readers skip it, and its entry is computed again.
"""

import json
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

CHECKPOINT_FILE_PATTERN = "journal-*.jsonl"
STREAM_SUFFIX = ".arrays"
SYNC_INTERVAL_SECONDS = 10
Entry = dict[str, Any]  # JSON values, with at least an `id`


class ArrayLocation(NamedTuple):
    """The byte range of an array in a stream. A stored entry holds it in place of the array."""

    file: str
    start: int
    end: int


class CheckpointWriter:
    """A context manager that appends entries to a new checkpoint file in an existing directory."""

    def __init__(self, directory: Path) -> None:
        path = directory / CHECKPOINT_FILE_PATTERN.replace("*", uuid.uuid4().hex[:12])
        self._file, self._stream_path = path.open("xb"), path.with_suffix(STREAM_SUFFIX)
        self._last_sync_time = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            self._sync_files()

    def append_entry(self, entry: Entry) -> Entry:
        """Store `entry`, and return it as stored: with an `ArrayLocation` in place of each of its `arrays`."""
        if "arrays" in entry:
            entry = entry | {"arrays": self._append_arrays(entry["arrays"])}
        self._file.write(json.dumps(entry).encode() + b"\n")
        self._file.flush()  # survives a killed process; only fsync survives a power loss
        if time.monotonic() - self._last_sync_time > SYNC_INTERVAL_SECONDS:
            self._sync_files()
        return entry

    def _append_arrays(self, arrays: Mapping[str, np.ndarray]) -> dict[str, ArrayLocation]:
        locations = {}
        with self._stream_path.open("ab") as stream:
            for name, array in arrays.items():
                start = stream.tell()
                np.save(stream, array, allow_pickle=False)
                locations[name] = ArrayLocation(self._stream_path.name, start, stream.tell())
        return locations

    def _sync_files(self) -> None:
        if self._stream_path.exists():
            with self._stream_path.open("ab") as stream:
                os.fsync(stream.fileno())
        os.fsync(self._file.fileno())
        self._last_sync_time = time.monotonic()


def iter_entries(directory: Path) -> Iterator[Entry]:
    """Yield every complete entry in `directory`, with array locations. The files come in arbitrary order."""
    for path in sorted(directory.glob(CHECKPOINT_FILE_PATTERN)):
        for line in path.read_bytes().split(b"\n"):
            with suppress(ValueError):
                entry = json.loads(line)
                if isinstance(entry, dict) and "id" in entry and _has_complete_arrays(directory, entry):
                    yield entry


def _has_complete_arrays(directory: Path, entry: Entry) -> bool:
    """After a power loss, an entry's line may be on disk without its arrays."""
    return all(
        (directory / file).is_file() and (directory / file).stat().st_size >= end
        for file, _, end in entry.get("arrays", {}).values()
    )


def read_checkpoint(directory: Path) -> dict[str, Entry]:
    """Return the complete entries in `directory` by id. If an id was stored twice, either entry may be returned."""
    return {entry["id"]: entry for entry in iter_entries(directory)}


def load_array(directory: Path, location: Any) -> np.ndarray:
    """Load the array at `location`, which is a value of the `arrays` of an entry in `directory`."""
    file, start, _ = location
    with (directory / file).open("rb") as stream:
        stream.seek(start)
        return np.load(stream)


def remove_checkpoint(directory: Path) -> None:
    """Delete the checkpoint files and array streams in `directory`."""
    for path in [*directory.glob(CHECKPOINT_FILE_PATTERN), *directory.glob(f"journal-*{STREAM_SUFFIX}")]:
        path.unlink(missing_ok=True)
