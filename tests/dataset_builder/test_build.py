"""The default build, rebuilds, interrupted builds and the pinned prompts."""

import dataclasses
import itertools
import math

import pytest
from datasets import load_dataset
from hypothesis import given
from hypothesis import strategies as st

from dataset_builder import build
from dataset_builder.build import build_dataset
from dataset_builder.card import read_builds
from dataset_builder.conditions import CONDITIONS
from dataset_builder.layouts import Layout, scatter_centres
from dataset_builder.questions import INSTRUCTION, build_prompt_levels
from dataset_builder.rows import COLUMNS
from tests.conftest import shrink_main
from vlm_count.errors import UserError


@pytest.fixture
def output_directory(monkeypatch, tmp_path):
    """Shrink `main` to two counts, and return its default output directory."""
    shrink_main(monkeypatch)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "vlm-count"


def load_test_split(directory):
    return load_dataset(directory.name, split="test", cache_dir=directory.parent / "cache")


def test_default_build_fingerprint_and_size(dataset):
    assert read_builds(dataset)["main"].fingerprint == "a3830ab49b109d51"
    assert sum(file.stat().st_size for file in dataset.rglob("*")) < 50e6


def test_dataset_loads_and_streams(dataset, monkeypatch, tmp_path):
    monkeypatch.chdir(dataset.parent)
    rows = load_dataset("vlm-count", cache_dir=tmp_path)["test"]
    assert (rows.config_name, len(rows), rows.column_names) == ("main", 10_000, list(COLUMNS))
    table = rows.select_columns(["id", "factor", "level", "layout_id", "prompt_level", "count_bucket"]).to_pandas()
    assert table["id"].is_unique
    assert table.groupby(["factor", "level", "layout_id", "prompt_level"]).ngroups == 40 * 50 * 5
    assert list(table["count_bucket"].unique()) == ["0-9", "10-19", "20-29", "30-39", "40-50"]
    first = next(iter(load_dataset("vlm-count", split="test", streaming=True)))
    assert (first["id"], first["image"].size, first["mask"].size) == (rows[0]["id"], (512, 512), (512, 512))


def test_card_has_required_sections(dataset):
    card = (dataset / "README.md").read_text(encoding="utf-8")
    assert (dataset / "contact-sheet.png").is_file()
    for part in ["(contact-sheet.png)", "license: mit", "2511.17722", *(f"`{name}`" for name in COLUMNS)]:
        assert part in card


@pytest.mark.slow
def test_fingerprint_follows_seed_not_workers(output_directory):
    one, three, other = (
        build_dataset(output_directory, seed=seed, workers=n)[0] for seed, n in [(5, 1), (5, 3), (6, 3)]
    )
    assert one.fingerprint == three.fingerprint != other.fingerprint


def test_unexpected_default_fingerprint_warns(output_directory, capsys):
    build_dataset(output_directory)
    assert "not the published a3830ab49b109d51" in capsys.readouterr().err


@pytest.mark.slow
def test_rebuild_never_loads_stale_rows(output_directory):
    build_dataset(output_directory, seed=1)
    before = load_test_split(output_directory)[0]["centers"]
    (output_directory / "notes.txt").write_text("mine")
    build_dataset(output_directory, seed=2, layouts_per_count=2)
    assert load_test_split(output_directory)[0]["centers"] != before
    assert len(set(load_test_split(output_directory)["layout_id"])) == 4
    assert len(list(output_directory.glob("main/*"))) == 1
    assert (output_directory / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("stage", ["render_rows", "render_card"])
@pytest.mark.slow
def test_interrupted_build_keeps_previous_build(output_directory, monkeypatch, stage):
    [old] = build_dataset(output_directory, seed=1)

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(build, stage, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        build_dataset(output_directory, seed=2)
    assert read_builds(output_directory)["main"] == old
    assert load_test_split(output_directory)[0]["centers"] == [
        list(centre) for centre in scatter_centres(Layout(1, 3, 0).create_rng(), 3)
    ]


def test_foreign_directory_is_never_overwritten(output_directory):
    output_directory.mkdir()
    (output_directory / "README.md").write_text("my project")
    with pytest.raises(UserError, match="not made by the dataset builder"):
        build_dataset(output_directory)
    assert [(file.name, file.read_text()) for file in output_directory.iterdir()] == [("README.md", "my project")]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"configs": ["mian"]}, "Did you mean 'main'"), ({"layouts_per_count": 0}, "from 1 to 1000")],
)
def test_invalid_options_are_rejected(output_directory, options, message):
    with pytest.raises(UserError, match=message):
        build_dataset(output_directory, **options)
    assert not output_directory.exists()


@given(st.integers(), st.integers(1, 50), st.integers(0, 999))
def test_layout_spacing_fits_any_shape(seed, count, index):
    centres = scatter_centres(Layout(seed, count, index).create_rng(), count)
    assert len(centres) == count
    assert all(29 <= value <= 512 - 29 for centre in centres for value in centre)
    assert all(math.dist(a, b) >= 54 for a, b in itertools.combinations(centres, 2))


@pytest.mark.parametrize(
    ("condition", "subjects"),
    [
        (
            ("object_shape", "star"),
            [
                "black color objects in this image",
                "black color stars in this image",
                "black color stars in this image with white background",
                "solid black color stars in this image with plain white background",
            ],
        ),
        (
            ("object_texture", "dots"),
            [
                "blue and green color objects in this image",
                "objects with dots pattern in this image",
                "blue and green color objects with dots pattern in this image",
                "blue and green color circles with dots pattern in this image",
            ],
        ),
        (
            ("background_color", "black"),
            [
                "white color objects in this image",
                "objects in this image with black background",
                "white color objects in this image with black background",
                "white color circles in this image with black background",
            ],
        ),
    ],
)
def test_prompts_are_pinned(condition, subjects):
    [selected] = [item for item in CONDITIONS if dataclasses.astuple(item)[:2] == condition]
    expected = [f"Count the number of {text}. {INSTRUCTION}" for text in ["distinct objects in this image", *subjects]]
    assert list(build_prompt_levels(selected).values()) == expected
    assert INSTRUCTION == "Answer the count within curly brackets, eg.{10}"
