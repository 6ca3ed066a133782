"""`--class-name`, the groups of related images, and layouts that share an image."""

import json
from dataclasses import replace

import pandas as pd
import pytest

from dataset_builder import build_dataset
from dataset_builder.configs import CONFIGS
from eval.data.selection import merge_linked_ids
from eval.runs.hub import redact_run
from eval.runs.verify import check_runs
from tests.helpers.custom_datasets import load_sample_set, write_files
from vlm_count.errors import UserError

PATTERN = r"(ward\d)_[0-9]+"
OPTIONS = {"class_names": {"RBC": "red blood cells"}, "group_pattern": PATTERN}


@pytest.fixture(scope="module")
def smears(tmp_path_factory):
    """Four wards with three images each. The first image of each ward has the label WBC."""
    rows = [(f"day{n % 3}/ward{n // 3}_{n}.png", n, "RBC" if n % 3 else "WBC", n // 3, "control") for n in range(12)]
    table = pd.DataFrame(rows, columns=["file_name", "count", "label", "patient", "group"])
    files = {row[0]: row[1] for row in rows} | {"metadata.csv": table.to_csv(index=False)}
    return write_files(tmp_path_factory.mktemp("smears"), files)


@pytest.mark.parametrize("label_filter", ["label=RBC", "label=red blood cells"])
def test_class_name_renames_questions_and_filters(smears, label_filter):
    rows = load_sample_set(smears, class_names={"rbc": "red blood cells"}, filters=[label_filter], instruction="").rows
    assert list(rows["question"]) == ["Count the number of red blood cells in this image."] * 8


@pytest.mark.parametrize(
    "options",
    [
        {"group_pattern": PATTERN},
        {"group_pattern": r"(.+)_[0-9]+$"},
        {"group_pattern": r"(.+)_[0-9]+\.png"},
        {"group_pattern": r"ward\d"},
        {"columns": {"group": "Patient"}},
        {"columns": {"group": "patient"}, "prompts": {"short": "{label}?"}},
    ],
)
def test_groups_become_layouts(smears, options):
    rows = load_sample_set(smears, **options).rows
    assert list(pd.factorize(rows["layout_id"])[0]) == list(rows["patient"].astype(int))


def test_pattern_with_slash_matches_directories(smears):
    assert set(load_sample_set(smears, group_pattern="(.+)/").rows["layout_id"]) == {"day0", "day1", "day2"}


def test_group_column_needs_explicit_role(smears):
    rows = load_sample_set(smears).rows
    assert (rows["layout_id"].nunique(), set(rows["group"])) == (12, {"control"})


@pytest.mark.parametrize(("limit", "expected"), [(3, [1, 1, 1]), (4, [1, 1, 1, 1]), (6, [2, 2, 1, 1]), (20, [3] * 4)])
def test_limit_maximizes_group_count(smears, limit, expected):
    assert (
        list(load_sample_set(smears, group_pattern=PATTERN, limit=limit).rows["layout_id"].value_counts()) == expected
    )


def test_groups_keep_custom_layouts_intact(tmp_path):
    text = "file_name,count,layout_id,site\n0.png,1,x,a\n1.png,1,x,b\n2.png,1,y,b\n3.png,1,z,\n4.png,1,,"
    write_files(tmp_path, {f"{n}.png": n for n in range(5)} | {"metadata.csv": text})
    rows = load_sample_set(tmp_path, columns={"group": "site"}).rows
    assert list(rows["layout_id"]) == ["a", "a", "a", "z", rows["image_id"].iloc[-1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_names": {"RBX": "cells"}}, "Unknown class 'RBX'. Did you mean 'RBC'"),
        ({"class_names": {"RBC": "cells", "WBC": "cells"}}, "gives two classes the same name"),
        ({"class_names": {"RBC": " "}}, "gives no words"),
        ({"class_names": {"RBC": "cells"}, "columns": {"label": ""}}, "needs a label column"),
        ({"class_names": {"RBC": "cells"}, "columns": {"question": "group"}}, "already has a question"),
        ({"group_pattern": "(ward"}, "not a regular expression"),
        ({"group_pattern": "ward[0-2]"}, "row 11: --group-pattern .* does not match day0/ward3_9.png"),
        ({"group_pattern": PATTERN, "columns": {"group": "patient"}}, "Pass only one of them"),
        ({"columns": {"group": "ward"}}, "Unknown column 'ward'"),
    ],
)
def test_invalid_options_name_the_cause(smears, options, message):
    with pytest.raises(UserError, match=message):
        load_sample_set(smears, **options)


def test_options_are_recorded_verified_and_redacted(smears, evaluate_served):
    stored = evaluate_served(dataset=smears, limit=None, **OPTIONS)
    assert stored.run.dataset.model_dump(include=set(OPTIONS)) == OPTIONS
    assert stored.run.metrics.layouts == 4
    assert check_runs(stored.folder, str(smears)) == {stored.folder: []}

    public_run, public_rows, _ = redact_run(stored.run, stored.predictions)
    published = public_run.model_dump_json() + public_rows.to_csv()
    assert ("ward" in published, "RBC" in published, public_rows["layout_id"].nunique()) == (False, False, 4)

    content = stored.run.model_dump(mode="json")
    content["dataset"]["group_pattern"] = "(.+)/"
    (stored.folder / "run.json").write_text(json.dumps(content))
    assert "its layout_id column is not the dataset's" in check_runs(stored.folder, str(smears))[stored.folder]
    (stored.folder / "run.json").write_text(public_run.model_dump_json())
    with pytest.raises(UserError, match="--include-private"):
        check_runs(stored.folder, str(smears))


def test_linked_ids_merge_transitively():
    ids = pd.Series(["d", "b", "b", "c", "c", "a", None], dtype="str")
    links = pd.Series(["1", "1", "2", "2", None, None, "1"], dtype="str")
    assert list(merge_linked_ids(ids, links).fillna("missing")) == [*"bbbbba", "missing"]


def test_identical_images_merge_custom_layouts(tmp_path):
    text = "file_name,count,layout_id\na.png,1,x\ncopy.png,1,y\nb.png,2,z"
    write_files(tmp_path, {"a.png": 0, "copy.png": 0, "b.png": 1, "metadata.csv": text})
    assert list(load_sample_set(tmp_path).rows["layout_id"]) == ["x", "x", "z"]


def test_identical_images_merge_design_layouts(tmp_path, evaluate_served, capsys):
    design = "canvas: 260\ncounts: 13-16\nlayouts_per_count: 3\nbaseline: {object_size: 60, arrangement: grid}"
    build_dataset(tmp_path / "set", design=write_files(tmp_path, {"lattice.yaml": design}) / "lattice.yaml")
    stored = evaluate_served(dataset=tmp_path / "set", limit=None)
    assert (stored.predictions["image_id"].nunique(), stored.run.metrics.layouts) == (12, 4)
    assert "12 layouts count as 4" in capsys.readouterr().err


def test_built_in_config_keeps_layouts(tmp_path, monkeypatch):
    monkeypatch.setitem(CONFIGS, "binding", replace(CONFIGS["binding"], layouts={0: 2}))
    build_dataset(tmp_path, ["binding"])
    samples = load_sample_set(tmp_path, filters=["factor=baseline"])
    assert (samples.image_digests.nunique(), samples.rows["layout_id"].nunique()) == (1, 2)
