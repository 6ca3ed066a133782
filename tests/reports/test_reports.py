"""`report`, `compare` and `rescore` on simulated runs."""

import io
import json
import re

import numpy as np
import pandas as pd
import pytest

from eval import compare, find_runs, plot, report, rescore_run
from eval.metadata import NEUTRAL_REVISION
from eval.metrics.summary import build_attention_columns
from eval.reports.effects import compute_sweep_effects
from tests.helpers.simulated_runs import build_grid_rows, store_run
from vlm_count.errors import UserError

ROWS = build_grid_rows()
COUNT, RED = ROWS["count"], ROWS["factor"] == "object_color"


def test_csv_lists_models_with_contrasts(tmp_path, command):
    store_run(tmp_path, ROWS, COUNT * (1 + RED + 2 * (ROWS["prompt_level"] == "P2")), "first")
    store_run(tmp_path, ROWS, COUNT, "second")
    code, out, _ = command("report", tmp_path, "--by", "Level, prompt_level", "--format", "csv")
    table = pd.read_csv(io.StringIO(out)).set_index(["factor", "level", "prompt_level"])
    line = table.loc["object_color", "red", "P2"]
    assert (code, len(table), line["n"], line["first: mrce"], line["second: mrce"]) == (0, 6, 50, 3, 0)
    assert (line["first: delta mrce vs baseline"], line["first: delta mrce vs P1"]) == (1, 2)
    assert line["first: mrce low"] <= 3 < line["first: mrce high"]
    assert np.isnan(table.loc[("baseline", "baseline", "P1"), "first: delta mrce vs baseline"])


def test_numeric_groups_sort_numerically(tmp_path):
    store_run(tmp_path, ROWS[::-1], COUNT[::-1] + 1)
    table = pd.read_csv(io.StringIO(report([tmp_path], ["count"], ["bias"], "csv")))
    assert list(table) == ["count", "n", "bias", "bias low", "bias high", "bias marks"]
    assert table[["count", "n", "bias"]].to_dict("list") == {
        "count": list(range(1, 51)),
        "n": [6] * 50,
        "bias": [1] * 50,
    }


@pytest.mark.parametrize(
    ("style", "escaped"), [("csv", "'=cmd|<b>_1%"), ("md", r"=cmd\|\<b\>\_1%"), ("latex", r"\ensuremath{>}\_1\%")]
)
def test_names_are_escaped(tmp_path, style, escaped):
    store_run(tmp_path, ROWS, COUNT, "=cmd|<b>_1%")
    store_run(tmp_path, ROWS, COUNT, "other")
    assert escaped in report([tmp_path], ["factor"], format=style)


def test_different_rows_are_never_compared(tmp_path):
    store_run(tmp_path, ROWS, COUNT, "full")
    store_run(tmp_path, ROWS[:60], COUNT[:60], "sample")
    assert report([tmp_path]).count("rows of vlm-count") == 2
    with pytest.raises(UserError, match="different rows"):
        compare([tmp_path])


def test_compare_uses_rows_common_to_paths(tmp_path):
    for model in ("first", "second"):
        store_run(tmp_path, ROWS, COUNT, model)
    sample = store_run(tmp_path, ROWS[:60], COUNT[:60], "first")
    store_run(tmp_path, ROWS[:60], 2 * COUNT[:60], "first", reweight="amplify", baseline=sample)
    alone, both = compare([tmp_path / "first"]), compare([tmp_path / "first", tmp_path / "second"])
    assert re.findall(r"(changes on|\n ) (\d+) rows", alone) == [("changes on", "60"), ("\n ", "300")]
    assert re.findall(r"(changes on|\n ) (\d+) rows", both) == [("changes on", "300"), ("\n ", "60")]
    with pytest.raises(UserError, match="different rows"):
        compare([sample.folder, tmp_path / "second"])


def test_answers_and_attention_have_contrasts(tmp_path):
    shares = [build_attention_columns(np.full((2, 4), [[0.1], [0.3]]) + 0.1 * red) for red in RED]
    store_run(tmp_path / "recorded", ROWS.join(pd.DataFrame(shares)), (COUNT - 1 * RED).where(COUNT != 9))
    text = report([tmp_path], ["factor"], ["attention_image", "bias", "mae"], "csv")
    line = pd.read_csv(io.StringIO(text)).set_index("factor").loc["object_color"]
    for name, value in {"attention_image": 0.3, "bias": -1}.items():
        assert line[name] == pytest.approx(value)
    for name, value in {"attention_image": 0.1, "bias": -1, "mae": 1}.items():
        assert line[f"delta {name} vs baseline"] == pytest.approx(value)
    with pytest.raises(UserError, match="--record-attention"):
        report([store_run(tmp_path / "unrecorded", ROWS, COUNT).folder], metrics=["attention_image"])


def test_first_model_is_reference(tmp_path):
    worse, better = store_run(tmp_path, ROWS, 2 * COUNT, "worse"), store_run(tmp_path, ROWS, COUNT, "better")
    text = compare([worse.folder, better.folder])
    assert "Against worse (MRCE 1.000, capped 1.000)" in text
    assert next(line for line in text.splitlines() if line.startswith("better")).split()[1:4] == [
        "0.000",
        "0.000",
        "-1.000",
    ]


def test_sweep_compares_baseline_and_controls(tmp_path):
    baseline = store_run(tmp_path, ROWS, 3 * COUNT)
    control = store_run(tmp_path, ROWS, COUNT, reweight="mask:control=turned", baseline=baseline, role="control")
    guided = {"control_ids": [control.run.run_id], "uses_ground_truth": True}
    masked = store_run(tmp_path, ROWS, 2 * COUNT, reweight="mask", baseline=baseline, **guided)
    store_run(tmp_path, ROWS, 3 * COUNT + (ROWS.index < 7), reweight="neutral", baseline=baseline, role="noise floor")
    text = compare([tmp_path])
    lines = [" ".join(line.split()) for line in text.splitlines()]
    overall = next(line for line in lines if line.startswith("mask [uses ground truth] 1.000 1.000 -1.000"))
    assert f"{2**-49:.1e} {2**-48:.1e}" in overall
    assert any(line.startswith("mask [uses ground truth] turned 1.000 1.000 +1.000") for line in lines)
    assert any(line.startswith("mask [uses ground truth] object_color -1.000") for line in lines)
    assert "rounding alone flips 7 of 300 replies" in text
    assert "Against observer" in compare([masked.folder]), "the baseline is found beside the run"
    assert "[uses ground truth]" in report([masked.folder])


def test_low_answer_rate_is_never_best(tmp_path):
    baseline = store_run(tmp_path, ROWS, 3 * COUNT)
    store_run(tmp_path, ROWS, COUNT.where(COUNT % 2 == 1), reweight="focus", baseline=baseline)
    assert "No best reweighting" in compare([tmp_path])
    store_run(tmp_path, ROWS, 2 * COUNT, reweight="amplify", baseline=baseline)
    store_run(tmp_path, ROWS, 4 * COUNT, reweight="suppress", baseline=baseline)
    assert "chosen on odd counts: amplify." in compare([tmp_path])


def test_single_candidate_skips_selection(tmp_path):
    baseline = store_run(tmp_path, ROWS, 3 * COUNT)
    store_run(tmp_path, ROWS, COUNT, reweight="amplify:control=question", baseline=baseline, role="control")
    store_run(tmp_path, ROWS, 2 * COUNT, reweight="amplify", baseline=baseline)
    text = compare(tmp_path)
    assert "odd" not in text
    assert set(text.frame["comparison"]) == {"baseline"}


def test_noise_floor_counts_changed_follow_ups(tmp_path):
    def add_follow_ups(text):
        return ROWS.assign(follow_up=pd.Series(text, ROWS.index).where(ROWS.index < 5), follow_up_cut_off=False)

    answers = COUNT.where(ROWS.index >= 5)
    baseline = store_run(tmp_path, add_follow_ups("1"), answers)
    flipped_answers = answers + (ROWS.index == 9)
    store_run(tmp_path, add_follow_ups("2"), flipped_answers, reweight="neutral", baseline=baseline, role="noise floor")
    assert "flips 6 of 300 replies" in compare(tmp_path)


def test_current_neutral_supersedes_old_kind(tmp_path):
    baseline = store_run(tmp_path, ROWS, COUNT)
    header = {"reweight": "neutral", "baseline": baseline, "role": "noise floor"}
    old = store_run(tmp_path, ROWS, COUNT, **header)
    assert "flips 0 of 300" in compare(tmp_path), "the old kind is used if it is the only one"

    answers = COUNT + (ROWS.index < 7)
    current = store_run(tmp_path, ROWS, answers, run_id="1" * 16, sources=[NEUTRAL_REVISION], **header)
    text = compare(tmp_path)
    assert re.findall(r"flips (\d+) of", text) == ["7"]
    page_effects = compute_sweep_effects(baseline.run, [current.run, old.run])
    for frame in (text.frame, page_effects, plot(tmp_path, only="effects")["effects"].frame):
        assert set(frame["run_id"]) == {current.run.run_id}
    labels = report(tmp_path).frame.set_index("run_id")["run"].to_dict()
    assert labels[old.run.run_id] == "observer + neutral (old kind)"
    assert labels[current.run.run_id] == "observer + neutral"


def test_current_neutral_supersedes_only_its_sweep(tmp_path):
    for dtype, sources in (("float16", []), ("bfloat16", [NEUTRAL_REVISION])):
        baseline = store_run(tmp_path, ROWS, COUNT, dtype=dtype)
        store_run(
            tmp_path, ROWS, COUNT, "observer", "neutral", baseline, dtype=dtype, role="noise floor", sources=sources
        )
    runs = [stored.run for stored in find_runs(tmp_path)]
    assert [len(compute_sweep_effects(run, runs)) for run in runs if run.role == "baseline"] == [2, 2]


def test_rescore_reparses_stored_replies(tmp_path, command):
    stored = store_run(tmp_path, ROWS, COUNT)
    rows = stored.predictions.copy()
    rows.loc[:3, "reply"], rows.loc[3, "status"] = ["", "None", "{2}", "{1"], "cut_off"
    rows.to_parquet(stored.folder / "predictions.parquet")
    assert command("rescore", tmp_path)[0] == 0
    [rescored] = find_runs([tmp_path])
    assert rescored.run.metrics.mrce == pytest.approx(4 / 300)
    assert list(rescored.predictions["status"][:4]) == ["no_count", "answered", "answered", "cut_off"]
    assert list(rescored.predictions["reply"][:2]) == ["", "None"]


def test_rescore_drops_attention_of_changed_rows(tmp_path):
    stored = store_run(
        tmp_path, ROWS.join(pd.DataFrame([build_attention_columns(np.full((2, 4), 0.2))] * len(ROWS))), COUNT
    )
    stored.predictions.assign(prediction=COUNT.mask(ROWS.index == 3, 99)).to_parquet(
        stored.folder / "predictions.parquet"
    )
    rescored = rescore_run(stored)
    assert list(np.flatnonzero(rescored.predictions["attention_image"].isna())) == [3]
    assert rescored.run.attention.overall.n == len(ROWS) - 1


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: text[:200], "cut short"),
        (lambda text: json.dumps(json.loads(text) | {"format_version": 99}), "newer format 99"),
        (lambda text: text.replace('"mrce": 0.0', '"mrce": NaN', 1), "metrics.mrce"),
    ],
)
def test_corrupt_run_file_is_reported(tmp_path, corrupt, message):
    file = store_run(tmp_path, ROWS, COUNT).folder / "run.json"
    file.write_text(corrupt(file.read_text()))
    with pytest.raises(UserError, match=message):
        report([tmp_path])
