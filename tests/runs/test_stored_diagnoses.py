"""Diagnoses are stored and pushed with the results."""

import json
import shutil

import pytest

from eval import diagnose, push_runs
from eval.runs.diagnoses import DIAGNOSIS_FILE, find_diagnoses, store_diagnosis
from tests.helpers.simulated_runs import build_grid_rows, store_run
from tests.helpers.stored_files import DIAGNOSIS_FORMAT_1, DIAGNOSIS_FORMAT_2
from tests.helpers.synthetic_model import COUNTS, create_synthetic_model
from vlm_count.errors import UserError


def list_pushed_files(hub):
    return sorted(name.rpartition("/")[2] for name in hub.repos["dataset", "ada/results"].files if name[0] != ".")


@pytest.mark.parametrize("sample", [DIAGNOSIS_FORMAT_1, DIAGNOSIS_FORMAT_2])
def test_released_diagnosis_loads_with_same_id(sample):
    [(directory, diagnosis)] = find_diagnoses(sample).items()
    written = json.loads((directory / DIAGNOSIS_FILE).read_bytes())
    assert diagnosis.model_dump(mode="json", exclude_unset=True) == written
    assert directory == sample / diagnosis.path


@pytest.mark.slow
def test_stored_diagnosis_matches_its_tables(hub, tmp_path):
    options = {"output_dir": tmp_path / "results", "push_to_hub": "ada/results", "name": "ada/synthetic"}
    diagnosis = diagnose(
        *create_synthetic_model(), out=tmp_path / "out", only="patching", counts=COUNTS, layouts=1, **options
    )
    [(directory, stored)] = find_diagnoses(tmp_path / "results").items()
    assert (directory.parent.name, stored.findings, stored.probes) == ("ada--synthetic", diagnosis.findings, [])
    last = diagnosis.tables["patching"].query("group == 'last'")["share"]
    assert [patch.value for patch in stored.patching if patch.group == "last"] == pytest.approx(list(last), abs=1e-4)
    assert list_pushed_files(hub) == ["README.md", DIAGNOSIS_FILE]
    assert store_diagnosis(diagnosis.to_stored(), tmp_path / "results") == directory


def test_push_accepts_diagnoses_with_or_without_runs(hub, tmp_path):
    results = shutil.copytree(DIAGNOSIS_FORMAT_1, tmp_path / "results")
    assert [line.split()[0] for line in push_runs(results, "ada/results")] == ["Pushed"]
    store_run(results, rows := build_grid_rows(), rows["count"])
    assert ["already" in line for line in push_runs(results, "ada/results")] == [False, True]
    assert list_pushed_files(hub) == ["README.md", DIAGNOSIS_FILE, "predictions.parquet", "run.json"]
    with pytest.raises(UserError, match="no finished run"):
        push_runs([results, tmp_path / "nowhere"], "ada/results")


def test_diagnosis_with_local_path_is_rejected(hub, tmp_path):
    [diagnosis] = find_diagnoses(DIAGNOSIS_FORMAT_1).values()
    store_diagnosis(diagnosis.model_copy(update={"method": {"model": f"file={tmp_path}/x"}}), tmp_path / "results")
    with pytest.raises(UserError, match="holds a local path"):
        push_runs(tmp_path / "results", "ada/results")
    assert not hub.repos
