"""Runs with equal names are labelled by what differs, in tables, figures and the leaderboard."""

import shutil

import pytest

from eval import compare, plot, report
from eval.runs.hub import Upload
from space.catalog import Catalog
from tests.helpers.simulated_runs import build_grid_rows, store_run

ROWS = build_grid_rows(range(1, 13))
COUNT = ROWS["count"]


def test_dtype_label_matches_in_all_outputs(tmp_path):
    runs = [store_run(tmp_path, ROWS, COUNT + 1, dtype=dtype) for dtype in ("float32", "bfloat16")]
    expected = {"observer (float32)", "observer (bfloat16)"}
    [board] = Catalog(str(tmp_path)).refresh_snapshot().boards.values()
    assert set(report(runs).frame["run"]) == set(board.labels.values()) == expected
    assert set(compare(runs).frame.loc[0, ["run", "against"]]) == expected
    assert set(plot(runs, only="error")["error"].frame["run"]) == expected


@pytest.mark.parametrize("style", ["text", "md"])
def test_each_sweep_names_its_baseline(tmp_path, style):
    for dtype in ("float32", "bfloat16"):
        baseline = store_run(tmp_path, ROWS, COUNT + 1, dtype=dtype)
        store_run(tmp_path, ROWS, COUNT, reweight="amplify", baseline=baseline, dtype=dtype)
    text = compare(tmp_path, style)
    assert "Against observer (bfloat16)" in text
    assert "Against observer\n" not in text


def test_results_directory_distinguishes_runs(tmp_path):
    runs = [store_run(tmp_path / name / "results", ROWS, COUNT) for name in ("monday", "tuesday")]
    assert set(report(runs).frame["run"]) == {"observer (in monday/results)", "observer (in tuesday/results)"}


def test_weights_version_is_consistent(tmp_path):
    first = store_run(tmp_path, ROWS, COUNT)
    other_setup = first.run.setup.model_copy(update={"weights": "1"})
    second = store_run(tmp_path, ROWS, COUNT, run_id="1" * 16, setup=other_setup)
    store_run(tmp_path, ROWS, COUNT, reweight="amplify", baseline=second, run_id="2" * 16, setup=other_setup)
    store_run(tmp_path, ROWS, COUNT, reweight="amplify", baseline=first)
    labels = report(tmp_path).frame.set_index("run_id")["run"].to_dict()
    assert labels["1" * 16] == "observer (weights version 2)"
    assert labels["2" * 16] == "observer + amplify (weights version 2)"


def test_intervention_label_identifies_baseline(tmp_path):
    store_run(tmp_path, ROWS, COUNT)
    baseline = store_run(tmp_path, ROWS, COUNT, dtype="bfloat16")
    store_run(tmp_path, ROWS, COUNT + 1, reweight="amplify", baseline=baseline, dtype="bfloat16")
    assert "observer + amplify (bfloat16)" in set(report(tmp_path).frame["run"])


@pytest.mark.slow
def test_parent_directory_distinguishes_checkpoints(tmp_path, checkpoint, evaluate):
    runs = []
    for name in ("low-rate", "high-rate"):
        directory = shutil.copytree(checkpoint, tmp_path / name / "final")
        (directory / "notes.txt").write_text(name)  # changes the checkpoint's digest
        runs += evaluate(str(directory), limit=1)
    labels = report(runs).frame["run"].unique()
    assert [label.partition(",")[0] for label in labels] == ["final (from low-rate", "final (from high-rate"]
    assert "low-rate" not in Upload.from_stored_run(runs[0], include_private=True).run.model_dump_json()
