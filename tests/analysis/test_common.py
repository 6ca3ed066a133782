"""The cache key and the resumable store that the analyses share."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from eval.analysis.common import compute_cache_key, load_or_compute
from eval.analysis.tune.data import TuningExample


def load_squares(directory, items, shared_inputs=None, fail_at=None):
    """Return the square of each of `items`, and the items that were not cached."""
    computed = []

    def compute_squares(missing):
        for item in reversed(missing):
            if item == fail_at:
                raise KeyboardInterrupt
            computed.append(item)
            yield item, {"square": np.array(item**2)}

    entries = load_or_compute(directory, "squares", items, compute_squares, shared_inputs)
    return [int(entry["square"]) for entry in entries], sorted(computed)


def test_cache_key_covers_content_and_rejects_closures(tmp_path):
    image_path = tmp_path / "image"
    image_path.write_bytes(b"first")
    example = TuningExample("id", "layout", partial(Path, image_path), {"a": 1, "b": 2})
    variants = [example, replace(example, counts={"a": 1, "b": 3}), replace(example, counts={"b": 2, "a": 1})]
    keys = list(map(compute_cache_key, variants))
    assert compute_cache_key(replace(example)) == keys[0]
    image_path.write_bytes(b"second")
    assert len({*keys, compute_cache_key(example)}) == 4
    with pytest.raises(TypeError, match="type function"):
        compute_cache_key(replace(example, image=lambda: b""))


def test_interrupted_computation_resumes(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        load_squares(tmp_path, [1, 2, 3], fail_at=1)
    assert load_squares(tmp_path, [1, 2, 3]) == ([1, 4, 9], [1])
    assert load_squares(tmp_path, [3, 1]) == ([9, 1], [])


def test_changed_shared_inputs_invalidate_entries(tmp_path):
    load_squares(tmp_path, [1, 2], "first")
    assert load_squares(tmp_path, [1, 2], "second") == ([1, 4], [1, 2])


@pytest.mark.parametrize("pattern", ["*.jsonl", "*.arrays"])
def test_truncated_entry_is_recomputed(pattern, tmp_path):
    load_squares(tmp_path, [1, 2, 3])
    [path] = tmp_path.rglob(pattern)
    path.write_bytes(path.read_bytes()[:-5])
    assert load_squares(tmp_path, [1, 2, 3]) == ([1, 4, 9], [1])
