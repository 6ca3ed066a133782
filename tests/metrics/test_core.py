"""Metrics, breakdowns and paired contrasts on tables with known results."""

import numpy as np
import pandas as pd
import pytest

import eval as package
from eval.metrics.core import compute_metrics, compute_row_scores
from eval.metrics.paired import (
    AGAINST_BASELINE,
    AGAINST_FIRST_PROMPT_LEVEL,
    PairedRows,
    adjust_p_values_holm,
    select_best_run,
)
from eval.metrics.summary import summarise_scores
from eval.scoring.parser import parse_replies
from tests.helpers.simulated_runs import build_grid_rows, score_answers


def test_metrics_match_hand_computed_values():
    rows = build_grid_rows([0, 2, 4, 5, 8, 20], conditions=[("baseline", "baseline")], prompt_levels=["P1"])
    rows["reply"] = ["{0}", "{3}", "{10}", "no idea", "{8", "{20}"]
    rows = parse_replies(rows, [False, False, False, False, True, False])
    assert list(rows["status"]) == ["answered"] * 3 + ["no_count", "cut_off", "answered"]
    metrics = compute_metrics(rows)
    expected = {
        "n": 6,
        "mrce": (0.5 + 1.5 + 1 + 1 + 0) / 5,
        "capped_mrce": (0.5 + 1 + 1 + 1 + 0) / 5,
        "wild_share_of_mrce": 1.5 / 4,
        "wild_share_of_mrce_answered": 1.5 / 2,
        "wild_share_of_mae": 6 / 7,
        "constant_guess_accuracy": 1 / 6,
        "accuracy": 2 / 6,
        "mae": 7 / 4,
        "bias": 7 / 4,
        "median_relative_error": 1,
        "answer_rate": 4 / 6,
        "cut_off_rate": 1 / 6,
        "mrce_answered": 2 / 3,
        "anchor_rate": 1 / 2,
        "constant_guess": 4,
    }
    assert {name: getattr(metrics, name) for name in expected} == pytest.approx(expected)
    assert metrics.mrce_interval is None
    assert metrics.accuracy_interval is None


@pytest.mark.parametrize(("answer", "expected"), [(5, 0.81), (27, 1.69), (np.nan, 1.0)])
def test_constant_answers_have_expected_mrce(answer, expected):
    rows = build_grid_rows()
    metrics = compute_metrics(score_answers(rows, np.full(len(rows), answer)))
    assert metrics.mrce == pytest.approx(expected, abs=0.005)
    assert (metrics.constant_guess, round(metrics.constant_guess_mrce, 2)) == (5, 0.81)


def test_equal_levels_are_separated_by_factor():
    rows = build_grid_rows()
    scores = summarise_scores(score_answers(rows, rows["count"] * np.where(rows["factor"] == "object_color", 2, 1)))
    assert [(*group.key.values(), group.mrce, group.n) for group in scores.breakdowns["level"]] == [
        ("baseline", "baseline", 0, 100),
        ("object_color", "red", 1, 100),
        ("background_color", "red", 0, 100),
    ]
    assert sum(scores.per_layout.relative_error) / sum(scores.per_layout.error_rows) == scores.metrics.mrce


def test_contrasts_pair_by_layout_and_prompt():
    rows = build_grid_rows()
    rows = score_answers(
        rows, rows["count"] * (1 + (rows["factor"] == "object_color") + 2 * (rows["prompt_level"] == "P2"))
    )
    for contrast, members, expected in [
        (AGAINST_BASELINE, rows["factor"] == "object_color", 1),
        (AGAINST_BASELINE, rows["factor"] == "background_color", 0),
        (AGAINST_FIRST_PROMPT_LEVEL, rows["prompt_level"] == "P2", 2),
    ]:
        assert (
            PairedRows.from_contrast(rows, contrast, compute_row_scores(rows))
            .select_rows(members.to_numpy())
            .estimate_difference("mrce")
            .mean
            == expected
        )


def test_holm_adjusts_p_values():
    assert adjust_p_values_holm([0.04, None, 0.01, 0.03]) == [0.06, None, 0.03, 0.06]


def test_best_is_selected_on_odd_counts():
    rows = build_grid_rows()
    count, is_odd = rows["count"], rows["count"] % 2 == 1
    candidates = {
        "good on odd": score_answers(rows, np.where(is_odd, count, 3 * count)),
        "good on even": score_answers(rows, np.where(is_odd, 2 * count, count)),
    }
    baseline = score_answers(rows, 2 * count)[::-1]  # matched by id, not by position
    paired = [(name, PairedRows.from_runs(run, baseline)) for name, run in reversed(candidates.items())]
    best = select_best_run(paired, baseline["count"].to_numpy())
    assert (best.key, best.on_odd_counts.mean, best.on_even_counts.mean) == ("good on odd", -1, 1)


def test_evaluate_metric_matches_mrce():
    import evaluate

    predictions, references = [3, None, 2.5, 10**12, 4], [2, 5, 2, 10**12, 0]
    metric = evaluate.load(package.MRCE_METRIC, keep_in_memory=True)
    result = metric.compute(predictions=predictions, references=references)
    assert result == {"mrce": package.mrce(predictions, references)} == {"mrce": (0.5 + 1 + 0.25 + 0) / 4}


def test_missing_values_form_one_group():
    rows = build_grid_rows()
    rows["level"] = pd.Series(np.where(rows["factor"] == "baseline", None, "red"))
    assert sum(group.n for group in summarise_scores(score_answers(rows, rows["count"])).breakdowns["level"]) == len(
        rows
    )
