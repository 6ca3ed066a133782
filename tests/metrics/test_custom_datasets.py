"""Scores of custom datasets, which may have any number of layouts, counts and levels."""

import numpy as np
import pytest

from eval.metrics import summary
from eval.metrics.core import MAX_GROUPS
from eval.metrics.summary import summarise_scores
from eval.reports.effects import compute_mrce_difference
from eval.runs.store import read_run
from space import figures
from space.boards import build_boards
from space.catalog import MAX_RUN_FILE_BYTES
from space.views.heat_maps import render_heat_maps
from space.views.ranking import build_ranking
from tests.helpers.simulated_runs import build_custom_rows, score_answers, store_run

ROW_COUNT = 3 * summary.MAX_LAYOUTS  # run.json stops growing at MAX_LAYOUTS


@pytest.mark.slow
def test_large_run_fits_leaderboard_limit(tmp_path):
    numbers = np.arange(ROW_COUNT)
    names = numbers.astype(str)
    rows = build_custom_rows(70_000 - numbers % 20_000, factor=names, level=names, prompt_level=names)
    directory = store_run(tmp_path, rows, 2 * rows["count"]).folder
    assert (directory / "run.json").stat().st_size < MAX_RUN_FILE_BYTES / 3
    run = read_run(directory).run
    assert (run.metrics.layouts, sum(run.per_layout.rows), sum(run.per_count.rows)) == (ROW_COUNT,) * 3
    for groups in run.breakdowns.values():
        assert (len(groups), sum(group.n for group in groups)) == (MAX_GROUPS, ROW_COUNT)
    assert set(figures.plot_error_by_count({"huge": run}).data[0].y) == {1}


def test_blocked_totals_pair_in_any_order(tmp_path, monkeypatch):
    monkeypatch.setattr(summary, "MAX_LAYOUTS", 40)
    random = np.random.default_rng(0)
    rows = build_custom_rows(random.integers(1, 9, 500) * 4)
    answers = rows["count"] * random.integers(1, 9, 500)
    first = store_run(tmp_path, rows, answers, "first").run
    second = store_run(tmp_path, rows[::-1], (answers + rows["count"] // 4)[::-1], "second", dataset=first.dataset).run
    assert (len(first.per_layout.rows), len(build_boards([first, second], bundled=False))) == (40, 1)
    assert compute_mrce_difference(second, first).interval == pytest.approx((0.25, 0.25))
    assert figures.plot_error_by_count({"first": first}).data[0].x == tuple(range(4, 33, 4))


def test_baseline_and_largest_levels_are_kept(monkeypatch):
    monkeypatch.setattr(summary, "MAX_GROUPS", 3)
    rows = build_custom_rows([5] * 7, level=["a", "b", "b", "b", "c", "c", "baseline"])
    levels = summarise_scores(score_answers(rows, rows["count"]), None).breakdowns["level"]
    assert [(group.key["level"], group.n) for group in levels] == [("b", 3), ("baseline", 1), ("(2 others)", 3)]


def test_high_cardinality_columns_are_dropped_first(monkeypatch):
    monkeypatch.setattr(summary, "MAX_CUSTOM_GROUPS", 6)
    rows = build_custom_rows([5] * 20, **{f"of {size}": np.arange(20) % size for size in (2, 5, 3)})
    assert list(summarise_scores(score_answers(rows, rows["count"]), None).breakdowns)[4:] == ["of 2", "of 3"]


def test_layout_allows_several_counts(tmp_path):
    rows = build_custom_rows([2, 10] * 10, layout_id=(np.arange(20) // 2).astype(str))
    run = store_run(tmp_path, rows, np.full(20, 4)).run
    line = figures.plot_error_by_count({"m": run}).data[0]
    assert (line.x, line.y) == ((2, 10), pytest.approx((1, 0.6)))
    [board] = build_boards([run], bundled=False).values()
    assert [line["Accuracy"].value for line in build_ranking(board)] == [0.5, 0]


def test_custom_factors_need_no_baseline(tmp_path):
    rows = build_custom_rows([4] * 20, factor=["rank", "<b>"] * 10, level="any")
    run = store_run(tmp_path, rows, [4, 8] * 10).run
    page = render_heat_maps({"m": run})
    for part in ("change from all rows", "&lt;b&gt;", "1.00<small>+0.50</small>"):
        assert part in page
    [board] = build_boards([run], bundled=False).values()
    line = build_ranking(board)[-1]
    assert (line["Rank"].text, line["MRCE: rank"].value) == ("1", 0)
