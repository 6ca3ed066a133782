"""Custom tables keep their questions and counts, or are rejected with the cause."""

import json

import datasets
import numpy as np
import pandas as pd
import pytest

from eval import report
from tests.helpers.custom_datasets import load_sample_set
from tests.helpers.engine import create_image
from vlm_count.errors import UserError

DEFAULT_INSTRUCTION = "Answer the count within curly brackets."


@pytest.fixture
def write_table(tmp_path):
    """Return a function that writes columns, or a file's text, beside twelve images."""
    for number in range(12):
        create_image((60, 40), number).save(tmp_path / f"{number}.png")

    def write_rows(content, name="rows.csv"):
        if isinstance(content, dict):
            rows = pd.DataFrame({"file_name": [f"{n}.png" for n in range(len(next(iter(content.values()))))]} | content)
            content = rows.to_csv(index=False) if name.endswith("csv") else rows.to_json(orient="records", lines=True)
        (tmp_path / name).write_text(content)
        return tmp_path / name

    return write_rows


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"level": ["easy", "Baseline"]}, {"factor": ["level", "baseline"], "level": ["easy", "baseline"]}),
        ({"Factor": ["blur", None]}, {"factor": ["blur", "baseline"], "level": ["blur", "baseline"]}),
        ({"Layout ID": [7, 7]}, {"layout_id": ["7", "7"], "factor": ["baseline"] * 2}),
        ({"prompt_level": ["p1", "long"]}, {"prompt_level": ["P1", "long"]}),
    ],
)
@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
def test_custom_design_columns_are_used(write_table, columns, expected, name):
    rows = load_sample_set(write_table({"count": [3, 3]} | columns, name)).rows
    assert rows[list(expected)].to_dict("list") == expected


def test_custom_layouts_pair_levels(evaluate, write_table):
    design = {"layout_id": np.arange(12) // 2, "factor": ["baseline", "blur"] * 6}
    [stored] = evaluate(dataset=write_table({"count": np.arange(12) // 2 + 1} | design), limit=None)
    assert stored.run.metrics.layouts == 6
    assert "delta mrce vs baseline" in report(stored.folder, by="factor", format="csv")


def test_uncrossed_sample_covers_every_level(write_table):
    rows = load_sample_set(write_table({"count": range(12), "level": ["a", "b", "c"] * 4}), limit=6).rows
    assert rows["level"].value_counts().to_dict() == {"a": 2, "b": 2, "c": 2}


STANDARD_COLUMNS = dict.fromkeys(
    ["id", "count_bucket", "factor", "level", "prompt_level", "layout_id", "image_id"], ("x",)
)
WITH_EXAMPLE = "Cats? Answer the count within curly brackets, eg.{7}"


@pytest.mark.parametrize("extra_columns", [{}, {"level": ["easy"]}, STANDARD_COLUMNS])
@pytest.mark.parametrize(
    ("question", "instruction", "expected"),
    [
        ("How many cats?", None, f"How many cats? {DEFAULT_INSTRUCTION}"),
        ("How many cats?", "", "How many cats?"),
        ("How many cats?", "Digits only.", "How many cats? Digits only."),
        (WITH_EXAMPLE, None, WITH_EXAMPLE),
        (WITH_EXAMPLE, "", WITH_EXAMPLE),
        (None, "", "Count the number of objects in this image."),
    ],
)
def test_instruction_ignores_other_columns(write_table, extra_columns, question, instruction, expected):
    samples = load_sample_set(
        write_table({"count": [3], "question": [question]} | extra_columns), instruction=instruction
    )
    assert list(samples.rows["question"]) == [expected]


def test_split_column_selects_rows(write_table):
    file = write_table({"count": [1, 2, 3], "Split": ["train", "val", "Val"]}, "metadata.csv")
    pd.read_csv(file).to_parquet(file.with_suffix(".parquet"))
    for dataset in (file, file.parent, file.with_suffix(".parquet")):
        assert list(load_sample_set(dataset, split="val").rows["count"]) == [2, 3]
    with pytest.raises(UserError, match="Unknown split value 'test'"):
        load_sample_set(file, split="test")
    with pytest.raises(UserError, match="has no split 'val'"):
        load_sample_set(write_table({"count": [1]}), split="val")


def test_directory_split_defaults_to_only_one(write_table, tmp_path):
    for split in ("train", "val"):
        (tmp_path / split).mkdir()
        write_table("file_name,count\n../1.png,4\n", f"{split}/metadata.csv")
        if split == "train":
            assert list(load_sample_set(tmp_path).rows["count"]) == [4]
    with pytest.raises(UserError, match="Choose one with --split: train, val"):
        load_sample_set(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('file_name,count,notes\n1.png,1,"blurry\n2.png,2,ok\n', "Row 2 .* opens a quote"),
        ('file_name,count,notes\n1.png,1,ok\n2.png,2,"blurry\n3.png,3,a 5"\n4.png,4,ok\n', "Row 3 .* opens a quote"),
        ('file_name,count,notes,place\n1.png,1,"blurry,in', "Row 2 .* opens a quote"),
        ({"Number": [1, 2, 3]}, "'number' looks like a serial number.*--column count=NAME"),
        ({"Number": [4, 9], "answer": [2, 2]}, "'number' and 'answer' could each be the count"),
        ({"count": [3], "prompt": ["a photo of three cats"]}, "may not be a question.*--column question=prompt"),
        ({"count": [3], "label": [0]}, "row 2: the label 0 is not words"),
        ("file_name,count\n3.png,3\n3.png,8\n", "row 3: its count is 8, but row 2 has the same image and question"),
        ({"count": [1], "points": ["[1, 2, 3]"]}, "row 2: the points are none of"),
    ],
)
def test_ambiguous_table_is_rejected(write_table, content, message):
    with pytest.raises(UserError, match=message):
        load_sample_set(write_table(content))


def test_overrides_resolve_ambiguous_tables(write_table):
    assert list(load_sample_set(write_table({"Number": [1, 2, 3]}), columns={"count": "Number"}).rows["count"]) == [
        1,
        2,
        3,
    ]
    generated = write_table({"count": [3], "prompt": ["a photo of three cats"], "label": ["cats"]})
    assert (
        load_sample_set(generated, columns={"question": ""})
        .rows["question"]
        .str.startswith("Count the number of cats")
        .all()
    )
    assert list(
        load_sample_set(write_table('file_name,count,notes\n1.png,1,"two\nlines, closed"\n2.png,2,\n')).rows["count"]
    ) == [
        1,
        2,
    ]


def test_prompt_column_and_class_labels(write_table, tmp_path):
    assert list(load_sample_set(write_table({"count": [1], "prompt": ["How many cats?"]})).rows["question"]) == [
        f"How many cats? {DEFAULT_INSTRUCTION}"
    ]
    rows = datasets.Dataset.from_dict({"image": [create_image((60, 40))], "count": [1], "label": [1]})
    for name, names in {"label": ["apples", "pears"], "count": ["5", "9"]}.items():
        rows = rows.cast_column(name, datasets.ClassLabel(names=names))
    rows.to_parquet(tmp_path / "classes.parquet")
    loaded_rows = load_sample_set(tmp_path / "classes.parquet").rows
    assert (loaded_rows["count"][0], loaded_rows["question"][0]) == (
        9,
        f"Count the number of pears in this image. {DEFAULT_INSTRUCTION}",
    )


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv"])
@pytest.mark.parametrize("points", [[[8, 9]], [8, 9], [{"x": 8, "y": 9}], {"x": [8], "y": [9]}])
def test_point_formats_are_parsed(write_table, points, name):
    cell = json.dumps(points) if name.endswith("csv") else points
    assert list(load_sample_set(write_table({"count": [1], "points": [cell]}, name)).points) == [[[8.0, 9.0]]]


def test_json_array_filter_handles_nulls(write_table):
    rows = [{"file_name": f"{n}.png", "count": n, "year": year} for n, year in enumerate([None, 2020, 2021])]
    samples = load_sample_set(write_table(json.dumps(rows, indent=1), "rows.json"), filters=["year=2020"])
    assert list(samples.rows["count"]) == [1]
