"""The figures of `plot`, and their files."""

import re
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from eval import plot, report
from eval.plots import data
from eval.plots.style import draw_line_with_band, get_line_style
from space.catalog import BUNDLED_DIRECTORY
from tests.helpers.simulated_runs import (
    SPECIAL_CHARACTER_NAME,
    build_custom_rows,
    build_grid_rows,
    store_run,
    store_sweep,
)
from vlm_count.errors import UserError

ROWS = build_grid_rows(range(1, 13))
COUNT = ROWS["count"]


def read_svg_texts(svg):
    return [text.text for text in ElementTree.parse(svg).iter("{http://www.w3.org/2000/svg}text")]


@pytest.mark.slow
def test_all_figures_are_saved_with_data(tmp_path, command):
    code, out, _ = command(
        *("plot", BUNDLED_DIRECTORY / "attention" / "HuggingFaceTB--SmolVLM-256M-Instruct", "--out", tmp_path),
        *("--format", "pdf,SVG", "--name", f"SmolVLM-256M-Instruct={SPECIAL_CHARACTER_NAME}"),
    )
    names = {file.stem for file in tmp_path.iterdir()}
    assert code == 0
    assert {"error", "answer", "confusion", "ladder", "factor-object_color", "attention"} <= names
    assert set(out.split()) == {f"{tmp_path}/{name}.{kind}" for name in names for kind in ("pdf", "svg", "csv")}
    for name in names:
        pdf = (tmp_path / f"{name}.pdf").read_bytes()
        assert (b"/Type3" in pdf, b"/FontFile2" in pdf) == (False, True)
        assert float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", pdf)[1]) == 3.25 * 72
    assert SPECIAL_CHARACTER_NAME in read_svg_texts(tmp_path / "error.svg")
    assert pd.read_csv(tmp_path / "confusion.csv", index_col="count").to_numpy().sum() == 450
    assert matplotlib.rcParams["pdf.fonttype"] == 3, "the user's settings are restored"


def test_figure_matches_csv_and_report(tmp_path):
    rows = build_grid_rows(range(1, 4), prompt_levels=["P1"], layouts_per_count=9)
    stored = store_run(tmp_path, rows, rows["count"] + np.random.default_rng(0).integers(0, 2, len(rows)))
    plots = plot(stored, tmp_path / "out", only="error")
    assert [file.name for file in plots.files] == ["error.csv", "error.pdf"]
    table, expected = pd.read_csv(plots.files[0]), report(stored, "count").frame.query("metric == 'mrce'")
    columns = ["count", "value", "low", "high"]
    assert table[columns].to_numpy() == pytest.approx(expected[columns].to_numpy())
    assert plots["error"].figure.axes[0].lines[0].get_xydata() == pytest.approx(table[columns[:2]].to_numpy())


def test_effects_order_advantages_and_controls(tmp_path):
    store_sweep(tmp_path)
    [effects] = plot(tmp_path, only="effects").values()
    assert effects.frame["name"].tolist() == [
        *("var [unchanged] (changed 0.0%)", "amplify:layers=late", "amplify:layers=early"),
        *("mask [uses ground truth]", "tuned [trained]", "output control [trained]"),
    ]
    assert effects.frame["value"].tolist()[1:3] == [-2, -1]
    assert "Not drawn: 1 " in effects.figure.get_supxlabel().replace("\n", " ")


@pytest.mark.slow
def test_long_names_and_outliers_fit_figure(tmp_path):
    rows = build_custom_rows([0, 1, 2, 300] * 3, **{"../region": ["a rather long level name" * 2, "b", "c"] * 4})
    for model in ("x" * 120, "X" * 120, "short"):
        store_run(tmp_path, rows, rows["count"].mask(rows.index == 1, 999_999_999), model)
    plots = plot(tmp_path)
    assert len({name.casefold() for name in plots if "/" not in name}) == 6
    for item in plots.values():
        item.figure.draw_without_rendering()
        bounds, size = item.figure.get_tightbbox(), item.figure.get_size_inches()
        assert min(*bounds.min, *(size - bounds.max)) > -0.02


def test_unanswered_cell_has_no_color(tmp_path):
    stored = store_run(tmp_path, ROWS, (3 * COUNT).mask(ROWS["factor"] == "object_color"))
    heat_map = plot(stored, only="factors")["factor-object_color"]
    assert heat_map.frame["value"].tolist() == [2, 1]
    assert heat_map.figure.axes[0].collections[0].get_array().tolist() == [[2], [None]]


def test_line_styles_are_distinct_in_greyscale():
    assert len({(style["linestyle"], style["marker"]) for style in map(get_line_style, range(36))}) == 36


def test_missing_follow_ups_flag_counts(tmp_path):
    followed_up = pd.Series("Many.", ROWS.index).where(COUNT == 5)
    rows = ROWS.assign(follow_up=followed_up, follow_up_cut_off=pd.Series(False, ROWS.index, "boolean"))
    run = store_run(tmp_path, rows, COUNT.mask(COUNT.isin([5, 7]))).run
    flags = data.aggregate_by_count({"m": run}, "mrce").set_index("count")["marks"]
    assert flags[flags != ""].to_dict() == {5: "few answers", 7: "few answers; no follow-up"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "eps"}, "pdf, svg, png"),
        ({"only": "confusoin"}, "Did you mean 'confusion'"),
        ({"only": "attention"}, "--record-attention"),
        ({"width": 240}, "width must be between 2.5 and 20 inches, got 240"),
    ],
)
def test_invalid_option_writes_nothing(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        plot(store_run(tmp_path, ROWS, COUNT), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_band_skips_missing_bounds():
    axis = Figure().subplots()
    low, high = pd.Series([0, 1, None, 3, 4], dtype=object), [2, 3, None, 5, 6]
    line = draw_line_with_band(axis, range(5), range(1, 6), low, high, label="run", style_index=1, marker="")
    [band] = axis.collections
    assert (line.get_color(), line.get_marker()) == (get_line_style(1)["color"], "")
    assert matplotlib.colors.to_hex(band.get_facecolor()[0]) == line.get_color()
    assert [set(path.vertices[:, 0]) for path in band.get_paths()] == [{0, 1}, {3, 4}]
