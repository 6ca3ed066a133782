"""The resume store returns every complete entry, and no truncated one."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from eval.runs.checkpoint import CheckpointWriter, load_array, read_checkpoint


@given(replies=st.lists(st.text(), max_size=6), length=st.integers(0, 400), padding=st.sampled_from([b"", b"\0\0\0"]))
def test_truncated_checkpoint_yields_complete_lines(tmp_path_factory, replies, length, padding):
    directory = tmp_path_factory.mktemp("checkpoint")
    entries = [{"id": str(index), "reply": reply, "cut_off": False} for index, reply in enumerate(replies)]
    with CheckpointWriter(directory) as writer:
        for entry in entries:
            writer.append_entry(entry)
    [file] = directory.iterdir()
    content = file.read_bytes()[:length]
    file.write_bytes(content + padding)
    stored_entries = list(read_checkpoint(directory).values())
    assert stored_entries == entries[: len(stored_entries)]
    assert len(stored_entries) >= content.count(b"\n")


def test_entry_with_truncated_arrays_is_skipped(tmp_path):
    arrays = {"scalar": np.array(1.5), "text": np.array(["基", "b"]), "matrix": np.eye(3)}
    with CheckpointWriter(tmp_path) as writer:
        for entry_id in ("first", "second"):
            writer.append_entry({"id": entry_id, "arrays": arrays})
    [stream] = tmp_path.glob("*.arrays")
    stream.write_bytes(stream.read_bytes()[:-1])
    [entry] = read_checkpoint(tmp_path).values()
    assert entry["id"] == "first"
    np.testing.assert_equal(
        {name: load_array(tmp_path, location) for name, location in entry["arrays"].items()}, arrays
    )
