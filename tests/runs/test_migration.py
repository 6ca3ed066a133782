"""Runs of an earlier scorer version are rescored in memory when they are read."""

import json

import pandas as pd
import pytest

from eval import check_runs, find_runs, push_runs, rescore_run
from eval.metrics.core import SCORER_VERSION
from eval.runs.store import find_sweep_runs, get_run_path, read_run
from tests.helpers.custom_datasets import write_image_directory
from tests.helpers.fake_hub import FakeRepo
from tests.helpers.simulated_runs import build_grid_rows, store_run
from vlm_count.errors import UserError

ROWS = build_grid_rows(range(1, 6))


def store_outdated_run(results, parser=None, **options):
    """Store a run whose replies are all correct, but which scorer 3 read as 1 too high."""
    stored = store_run(results, ROWS, ROWS["count"] + 1, **options)
    stored.predictions.assign(reply=ROWS["count"].map("{{{}}}".format)).to_parquet(
        stored.folder / "predictions.parquet"
    )
    content = stored.run.model_dump(mode="json") | {"scorer_version": 3, "parser": parser}
    (stored.folder / "run.json").write_text(json.dumps(content))
    return stored.folder


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_migration_equals_rescore_and_writes_nothing(tmp_path, capsys):
    directory = store_outdated_run(tmp_path)
    files = read_files(directory)
    [migrated] = find_runs(directory)
    assert "Rescoring 1 run of an earlier scorer version" in capsys.readouterr().err
    assert (migrated.run.scorer_version, migrated.run.metrics.bias) == (SCORER_VERSION, 0)
    assert list(migrated.read_predictions(["prediction"])["prediction"]) == list(ROWS["count"])
    assert read_files(directory) == files
    rescored = rescore_run(migrated)
    assert migrated.run.model_dump() == rescored.run.model_dump()
    pd.testing.assert_frame_equal(migrated.predictions, rescored.predictions)


def test_migration_keeps_custom_parser_counts(tmp_path):
    migrated = read_run(store_outdated_run(tmp_path, parser="custom@0"))
    assert (migrated.run.scorer, migrated.run.metrics.bias) == ((3, "custom@0"), 1)
    assert list(migrated.predictions["prediction"]) == list(ROWS["count"] + 1)
    with pytest.raises(UserError, match="Give it with --parser"):
        rescore_run(migrated)


def test_rescore_prints_stored_score(tmp_path, command):
    assert "0.457 → 0.000" in command("rescore", store_outdated_run(tmp_path))[1]


def test_check_verifies_stored_scores(tmp_path):
    dataset = write_image_directory(tmp_path)
    directory = store_outdated_run(tmp_path)
    discrepancies = check_runs(directory, dataset)[directory]
    assert "its prediction column does not follow from its replies" in discrepancies
    assert f"it was read by scorer version 3, and this is {SCORER_VERSION}" in discrepancies


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [(lambda rows: rows[:1], "does not hold the"), (lambda rows: rows.assign(count="x"), "cannot be rescored")],
)
def test_migration_rejects_corrupt_predictions(tmp_path, corrupt, message):
    path = store_outdated_run(tmp_path) / "predictions.parquet"
    corrupt(pd.read_parquet(path)).to_parquet(path)
    with pytest.raises(UserError, match=message):
        find_runs(tmp_path)


def test_sweep_includes_migrated_runs(tmp_path):
    baseline = store_run(tmp_path, ROWS, ROWS["count"])
    migrated_directory = store_outdated_run(tmp_path, reweight="amplify", baseline=baseline)
    store_outdated_run(tmp_path, parser="custom@0", reweight="focus", baseline=baseline)
    assert [stored.folder for stored in find_sweep_runs(baseline)] == [migrated_directory]


@pytest.mark.parametrize(("parser", "is_replaced"), [(None, True), ("custom@0", False)])
def test_push_replaces_outdated_copy(tmp_path, hub, parser, is_replaced):
    directory = store_outdated_run(tmp_path, parser)
    run_path = get_run_path(read_run(directory).run)
    files = {f"{run_path}/{name}": content for name, content in read_files(directory).items()}
    repo = hub.repos["dataset", "ada/results"] = FakeRepo(commits=[files])
    push_runs(directory, "ada/results", include_private=True)
    published_version = json.loads(repo.files[f"{run_path}/run.json"])["scorer_version"]
    assert (published_version, len(repo.commits)) == ((SCORER_VERSION, 2) if is_replaced else (3, 1))
