"""Every later release must read all that release 0.1.0 stored. Never regenerate these files.

They came from `python -m dataset_builder --config anchor`, and SmolVLM-256M on it with `--limit 10 --reweight amplify
--record-attention --processor-arg do_image_splitting=false`.
"""

import hashlib
import json
import shutil

import pandas as pd
import pytest
from datasets import load_dataset

from dataset_builder import build_dataset, push_dataset
from dataset_builder.card import read_builds
from eval import check_runs, compare, find_runs, push_runs, report, rescore_run
from eval.runs.store import read_run_file
from space.catalog import Catalog
from space.images import ImageProvider
from space.views.ranking import build_ranking
from tests.conftest import shrink_main
from tests.helpers.stored_files import RUN_FORMAT_1

pytestmark = pytest.mark.slow


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(RUN_FORMAT_1, tmp_path / "stored")


def contains_fields(actual, written, abs_tolerance):
    """Later releases may add fields."""
    if isinstance(written, dict):
        return all(
            key in actual and contains_fields(actual[key], value, abs_tolerance) for key, value in written.items()
        )
    if isinstance(written, list):
        return len(actual) == len(written) and all(
            contains_fields(*pair, abs_tolerance) for pair in zip(actual, written, strict=True)
        )
    return actual == (pytest.approx(written, abs=abs_tolerance) if isinstance(written, float) else written)


def remove_scorer_specific_fields(content):
    """A migrated run has the current scorer's version and confidence intervals."""
    if isinstance(content, list):
        return list(map(remove_scorer_specific_fields, content))
    if not isinstance(content, dict):
        return content
    keys = [key for key in content if not key.endswith(("interval", "scorer_version"))]
    return {key: remove_scorer_specific_fields(content[key]) for key in keys}


def test_released_files_are_unchanged():
    content = b"".join(file.read_bytes() for file in sorted(RUN_FORMAT_1.rglob("*")) if file.is_file())
    assert hashlib.sha256(content).hexdigest()[:16] == "8c4578c2b786527f"


def test_released_dataset_loads_and_extends(released, evaluate, monkeypatch):
    directory = released / "vlm-count"
    rows = load_dataset(str(directory), "anchor", split="test", cache_dir=released / "cache")
    assert (len(rows), rows[-1]["count"], rows[-1]["image"].size, rows[-1]["mask"].mode) == (290, 50, (512, 512), "L")
    [new] = evaluate(dataset=directory, config="anchor", limit=10)
    assert {old.run.dataset.fingerprint for old in find_runs([released / "results"])} == {new.run.dataset.fingerprint}
    shrink_main(monkeypatch)
    build_dataset(directory)
    assert read_builds(directory)["anchor"] == new.run.dataset.build


def test_every_stored_value_is_read(released):
    runs = find_runs([released / "results"])
    assert [stored.run.reweight for stored in runs] == [None, "amplify:factor=2"]
    for stored in runs:
        content = json.loads((stored.folder / "run.json").read_bytes())
        assert contains_fields(read_run_file(stored.folder).model_dump(mode="json"), content, abs_tolerance=0)
        assert contains_fields(
            stored.run.model_dump(mode="json"), remove_scorer_specific_fields(content), abs_tolerance=1e-9
        )
        written = pd.read_parquet(stored.folder / "predictions.parquet")
        pd.testing.assert_frame_equal(stored.predictions[written.columns], written)


def test_released_runs_are_reported_and_listed(released):
    assert "2.287 [0.237, 9.549]†" in report([released / "results"])
    assert "-0.880 [-2.290, -0.078]†" in compare([released / "results"])
    catalog = Catalog(str(released / "results"))
    [board] = catalog.refresh_snapshot().boards.values()
    assert build_ranking(board)[-1]["Pull of the example"].text == "1.01 (0.94 to 1.09)"
    assert (
        ImageProvider([])
        .get_image_uri(board.first, catalog.load_predictions(board.first).iloc[-1])
        .startswith("data:image/png")
    )


def test_rescored_released_runs_still_verify(released):
    assert list(check_runs([released / "results"], str(released / "vlm-count")).values()) == [[], []]
    for old in find_runs([released / "results"]):
        before = pd.read_parquet(old.folder / "predictions.parquet")
        pd.testing.assert_frame_equal(rescore_run(old).predictions[before.columns], before)
    assert list(check_runs([released / "results"]).values()) == [[], []]


def test_released_files_can_be_pushed(released, hub):
    push_dataset(released / "vlm-count", "ada/vlm-count")
    push_runs([released / "results"], "ada/results")
    assert len(load_dataset("ada/vlm-count", "anchor", split="test")) == 290
    assert len(load_dataset("ada/results", split="test")) == 100


def test_conflicting_custom_column_is_renamed(released):
    custom_columns = dict.fromkeys(
        ["count_probabilities", "follow_up", "read_from", "refusal", "source_refusal"], "custom"
    )
    for old in find_runs(released / "results"):
        path = old.folder / "predictions.parquet"
        pd.read_parquet(path).assign(**custom_columns).to_parquet(path)
    for _ in range(2):
        assert "2.287 [0.237, 9.549]†" in report(released / "results", by="source_count_probabilities")
        assert "-0.880 [-2.290, -0.078]†" in compare(released / "results")
        rescored, _ = map(rescore_run, find_runs(released / "results"))
        custom_names = [name for name, cells in rescored.predictions.items() if set(map(str, cells)) == {"custom"}]
        assert (set(custom_names), rescored.run.probabilities) == ({f"source_{name}" for name in custom_columns}, None)
