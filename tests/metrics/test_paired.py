"""Pairing across prompts, and on a user-selected column."""

import itertools

import numpy as np
import pandas as pd
import pytest

from eval import compare, find_runs, report
from space.catalog import BUNDLED_DIRECTORY
from tests.helpers.simulated_runs import build_custom_rows, build_grid_rows, store_run
from vlm_count.errors import UserError

GRID_ROWS = build_grid_rows(range(1, 13))
PROMPTS = {"plain": "How many?", "named": "Count the {object_color} things.", "polite": "Please count."}
CUSTOM_PROMPT_ROWS = build_grid_rows(range(1, 13), prompt_levels=list(PROMPTS)).assign(
    question=lambda rows: rows["prompt_level"].map(PROMPTS)
)
BUILD = find_runs(BUNDLED_DIRECTORY / "anchor")[0].run.dataset.build.model_copy(update={"config": "main"})


def store_with_selection(directory, rows, answers, **selection):
    dataset = store_run(directory / "draft" / str(len(list(directory.glob("draft/*")))), rows, answers).run.dataset
    return store_run(directory / "results", rows, answers, dataset=dataset.model_copy(update=selection))


def select_differences(text, metric="mrce"):
    return text.frame[text.frame["against"].notna() & (text.frame["metric"] == metric)]


@pytest.mark.parametrize(
    ("first", "second"),
    [({"pictures": "p"}, {"pictures": "p"}), ({"build": BUILD}, {"build": BUILD, "pictures": "p"})],
    ids=["by fingerprint", "an older run of the same build"],
)
def test_different_prompts_pair_by_image(tmp_path, first, second):
    default_run = store_with_selection(
        tmp_path, GRID_ROWS, GRID_ROWS["count"] * (1 + (GRID_ROWS["prompt_level"] == "P2")), **first
    )
    rows = CUSTOM_PROMPT_ROWS.sample(frac=1, random_state=0).reset_index(drop=True)
    is_red = rows["factor"] == "object_color"
    custom_run = store_with_selection(tmp_path, rows, rows["count"] * (2 + 3 * is_red), prompts=PROMPTS, **second)
    text = compare([default_run, custom_run])
    differences = select_differences(text).fillna({"factor": "all"}).set_index("factor")
    assert differences["value"].to_dict() == {"all": 1.5, "baseline": 0.5, "object_color": 3.5, "background_color": 0.5}
    assert differences.loc["all", ["score", "against_score", "p", "differs_in"]].tolist() == [2, 0.5, 2**-11, "wording"]
    assert differences.loc["all", "against"] == "observer (P1, P2)"
    assert all(part in text for part in ("differs in", "named: “Count the {object_color} things.”", "eg.{10}"))
    assert select_differences(compare([custom_run, default_run]))["value"].iloc[0] == -1.5


@pytest.mark.parametrize(
    ("first", "second", "shift"),
    [
        ({"pictures": "p"}, {"pictures": "q"}, 0),
        ({"build": BUILD}, {"build": BUILD.model_copy(update={"fingerprint": "of another seed"})}, 0),
        ({}, {}, 0),
        ({"build": BUILD}, {"build": BUILD}, 1),
    ],
    ids=["other images", "another seed", "uninformative ids", "other true counts"],
)
def test_equal_ids_alone_do_not_pair(tmp_path, first, second, shift):
    default_run = store_with_selection(tmp_path, GRID_ROWS, GRID_ROWS["count"], **first)
    custom_run = store_with_selection(
        tmp_path,
        CUSTOM_PROMPT_ROWS.assign(count=CUSTOM_PROMPT_ROWS["count"] + shift),
        CUSTOM_PROMPT_ROWS["count"],
        **second,
    )
    with pytest.raises(UserError, match="other images or true counts"):
        compare([default_run, custom_run])


def test_older_custom_runs_pair_by_pixels(tmp_path):
    rows = build_custom_rows(np.arange(1, 11))
    other = rows.assign(id="x" + rows["id"], question="Count them.")
    runs = [store_run(tmp_path, rows, rows["count"]), store_run(tmp_path, other, 3 * other["count"])]
    assert select_differences(compare(runs))["value"].tolist() == [2]


def test_custom_prompts_use_first_or_given_reference(tmp_path):
    extra = CUSTOM_PROMPT_ROWS["prompt_level"].map({"plain": 1, "named": 3, "polite": 7})
    custom_run = store_with_selection(
        tmp_path, CUSTOM_PROMPT_ROWS, CUSTOM_PROMPT_ROWS["count"] + extra, prompts=PROMPTS
    )
    for against, expected in (((), [np.nan, 2, 6]), ("Prompt_Level=Named", [-2, np.nan, 4])):
        differences = select_differences(report(custom_run, "prompt_level", "bias", against=against), "bias")
        assert differences["value"].tolist() == pytest.approx(expected, nan_ok=True)


def build_factorial_rows():
    cells = itertools.product(range(1, 11), [20, 40], ["red", "blue"])
    table = pd.DataFrame(cells, columns=["count", "size", "color"])
    return build_custom_rows(
        table["count"], size=table["size"], color=table["color"], layout_id=table["count"].map(str)
    )


def test_row_pairs_only_with_matching_reference(tmp_path, command):
    rows = build_factorial_rows().query("count > 4 or size == 40 or color == 'blue'").reset_index(drop=True)
    stored = store_run(tmp_path, rows, rows["count"] + (rows["size"] == 40) + 100 * (rows["color"] == "blue"))
    text = report(stored, metrics="bias", against={"size": 20})
    differences = select_differences(text, "bias").set_index("size").loc[40]
    assert differences[["against", "value", "low", "high"]].tolist() == ["size=20", 1, 1, 1]
    assert "the 16 of 20 rows" in text
    assert command("report", tmp_path, "--metrics", "bias", "--against", "size=20")[1] == text


def test_custom_contrast_reports_confound():
    run = find_runs(BUNDLED_DIRECTORY / "grid")[0]
    by_colour = report(run, against="object_color=black", metrics="capped_mrce")
    custom = select_differences(by_colour, "capped_mrce").set_index("object_color")
    built_in = select_differences(report(run, "level", "capped_mrce"), "capped_mrce").query("factor == 'object_color'")
    columns = ["value", "low", "high"]
    assert custom.loc["red", columns].tolist() == built_in.set_index("level").loc["red", columns].tolist()
    assert "also differ in object_texture." in by_colour


@pytest.mark.parametrize(
    ("against", "message"),
    [("size", "COLUMN=VALUE"), ("sise=20", "Did you mean 'size'"), ("size=30", "20, 40"), ("count=1", "No row can be")],
)
def test_invalid_reference_is_rejected(tmp_path, against, message):
    with pytest.raises(UserError, match=message):
        report(store_run(tmp_path, rows := build_factorial_rows(), rows["count"]), against=against)


def build_animal_rows(prompt_levels, has_labels):
    """12 images with 2 cats each. The first 6 also have 2 dogs, and the others have 5."""
    cells = itertools.product(range(12), ["cats", "dogs"], prompt_levels)
    table = pd.DataFrame(cells, columns=["image", "animal", "prompt"])
    image_ids = table["image"].map("{:016x}".format)
    rows = build_custom_rows(
        np.where((table["animal"] == "dogs") & (table["image"] >= 6), 5, 2),
        id=image_ids + table["animal"] + table["prompt"],
        image_id=image_ids,
        layout_id=image_ids,
        prompt_level=table["prompt"],
        question=table["prompt"] + " " + table["animal"],
    )
    return rows.assign(**{"label" if has_labels else "factor": table["animal"]})


@pytest.mark.parametrize("described_by", ["label", "factor", "question"])
def test_equal_count_questions_stay_separate(tmp_path, described_by):
    runs = []
    for prompt_levels, multiplier in ((["P1"], 1), (["short", "long"], 3)):
        rows = build_animal_rows(prompt_levels, has_labels=described_by != "factor").sample(
            frac=1, random_state=multiplier
        )
        rows = rows.drop(columns=["label"] if described_by == "question" else []).reset_index(drop=True)
        is_wrong = rows["question"].str.endswith("dogs") & (rows["count"] == 2)
        runs.append(store_run(tmp_path, rows, rows["count"] + 2 * multiplier * is_wrong))
    differences = select_differences(compare(runs)).fillna({"factor": "all"}).set_index("factor")
    assert [stored.run.metrics.mrce for stored in runs] == [0.25, 0.75]
    assert differences.loc["all", ["against_score", "score", "value"]].tolist() == [0.25, 0.75, 0.5]
    if described_by == "factor":
        assert differences["value"].to_dict() == {"all": 0.5, "cats": 0, "dogs": 1}


def test_question_subset_is_not_paired(tmp_path):
    rows = build_animal_rows(["P1"], has_labels=True)
    subset = rows.drop_duplicates(["image_id", "count"]).reset_index(drop=True)
    with pytest.raises(UserError, match="more questions about them"):
        compare([store_run(tmp_path, rows, rows["count"]), store_run(tmp_path, subset, subset["count"])])


def test_prompts_without_level_are_averaged(tmp_path):
    once, twice = build_animal_rows(["P1"], has_labels=True), build_animal_rows(["short", "long"], has_labels=True)
    twice["prompt_level"] = "P1"
    answers = twice["count"] * (1 + twice["question"].str.startswith("long"))
    assert (
        select_differences(compare([store_run(tmp_path, once, once["count"]), store_run(tmp_path, twice, answers)]))[
            "value"
        ].item()
        == 0.5
    )
