"""The small-sample flag, significance, and equal flags on the leaderboard and in `compare`."""

import numpy as np
import pytest

from benchmarks import coverage
from eval import compare, report
from eval.metrics.core import compute_metrics
from eval.metrics.flags import SMALL_SAMPLE_FLAG
from eval.metrics.paired import get_significant_sign
from eval.reports.effects import compute_sweep_effects
from eval.reports.summary import format_run_summary
from space.catalog import Catalog
from space.views.ranking import build_ranking, render_ranking_notes
from tests.helpers.simulated_runs import (
    build_config_selection,
    build_custom_rows,
    build_grid_rows,
    score_answers,
    store_run,
)

ROWS = build_custom_rows(np.random.default_rng(0).integers(1, 51, 50))
COUNT = ROWS["count"]


@pytest.mark.parametrize(
    ("design", "expected"),
    [
        ("custom, 50 images", 1),
        ("custom, 500 images", 1),
        ("custom, 500 of counts 2 to 10", 0),
        ("drawn, counts 1 to 9", 0),
    ],
)
def test_low_coverage_designs_are_flagged(design, expected):
    assert coverage.measure_flagged_fraction(coverage.DESIGNS[design], 200) == expected


def test_only_sampled_mrce_is_flagged():
    metrics = compute_metrics(score_answers(ROWS, COUNT + 1))
    assert [metrics.get_flags(name) for name in ("mrce", "capped_mrce", "accuracy")] == [(SMALL_SAMPLE_FLAG,), (), ()]
    assert not compute_metrics(score_answers(ROWS, COUNT + 1), fixed_counts=True).small_sample
    for counts in ([5, 10, 15] * 4, [1, 2, 7]):  # balanced, and too few for an interval
        assert not compute_metrics(score_answers(build_custom_rows(counts), counts)).small_sample


def test_small_sample_lists_capped_mrce_first(tmp_path):
    baseline = store_run(tmp_path, ROWS, COUNT + 1)
    store_run(tmp_path, ROWS, COUNT, reweight="amplify", baseline=baseline)
    [board] = Catalog(str(tmp_path)).refresh_snapshot().boards.values()
    texts = format_run_summary(baseline.run), report(tmp_path), compare(tmp_path)
    assert texts[0].index(" capped ") < texts[0].index(" MRCE ")
    assert list(texts[1].frame["metric"][:2]) == ["capped_mrce", "mrce"]
    assert texts[2].index("Δcapped") < texts[2].rindex("ΔMRCE")
    assert list(build_ranking(board)[0])[2:4] == ["Capped MRCE", "MRCE"]
    assert all(
        SMALL_SAMPLE_FLAG.meaning in text for text in (*texts, render_ranking_notes(board, build_ranking(board)))
    )


def test_generated_rows_are_never_flagged(tmp_path):
    dataset = build_config_selection(store_run(tmp_path / "custom", ROWS, COUNT))
    baseline = store_run(tmp_path / "drawn", ROWS, COUNT + 1, dataset=dataset)
    store_run(tmp_path / "drawn", ROWS, COUNT, reweight="amplify", baseline=baseline, dataset=dataset)
    assert SMALL_SAMPLE_FLAG.symbol not in report(tmp_path / "drawn") + compare(tmp_path / "drawn")


@pytest.mark.parametrize("rows", [build_grid_rows(range(1, 21)), ROWS], ids=["balanced", "sampled"])
@pytest.mark.slow
def test_leaderboard_and_compare_flags_match(tmp_path, rows):
    random = np.random.default_rng(0)

    def draw_answers():
        return (rows["count"] * random.lognormal(0, 0.6, len(rows))).round()

    baseline = store_run(tmp_path, rows, draw_answers())
    sweep = [
        store_run(tmp_path, rows, draw_answers(), reweight=f"amplify:layers={layer}", baseline=baseline).run
        for layer in range(12)
    ]
    page, terminal = (
        frame.query("comparison == 'baseline' and factor.isna() and metric == 'mrce'").set_index("run_id")["marks"]
        for frame in (compute_sweep_effects(baseline.run, sweep), compare(tmp_path).frame)
    )
    assert page.to_dict() == terminal.to_dict()
    assert page.nunique() == 2, "some changes have the outlier flag, and some do not"


@pytest.mark.parametrize(
    ("change", "p_value", "expected"),
    [(-0.1, 0.03, -1), (0.1, 0.03, 1), (-0.1, 0.05, 0), (-0.1, None, 0), (-0.1, np.nan, 0), (None, None, 0)],
)
def test_significance_threshold_is_five_percent(change, p_value, expected):
    assert get_significant_sign(change, p_value) == expected


def test_significance_level_is_configurable():
    assert [get_significant_sign(-0.1, p_value, 0.01) for p_value in (0.005, 0.03)] == [-1, 0]
