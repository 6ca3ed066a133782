"""The runs that the leaderboard shows until a user has their own, and the findings that quote them."""

import csv
import json
import os
import re
import runpy
import subprocess
from itertools import takewhile
from pathlib import Path

import pytest

from eval import check_runs, cli, find_runs
from eval.interventions.gains import TunedStep
from eval.interventions.tuning import open_tuning
from eval.metrics.core import SCORER_VERSION
from space.catalog import BUNDLED_DIRECTORY, Catalog
from space.views.ranking import build_ranking, format_ranking_csv
from tests.helpers.simulated_runs import build_grid_rows, store_run

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "examples" / "reproduce_findings.sh"
TABLE_NAMES = re.findall(r"^ +print_table (\S+)", SCRIPT.read_text(), re.MULTILINE)
FIGURE = r"[-+]?[\d.]+%? \[[-+\d.%, ]+\][†‡§¶]*"
# One line for each figure with an interval in README.md and docs/findings.md, in their order. `source` is a table of
# SCRIPT, a diagnosis or the tuning summary. A figure in a sentence has no `row`, and `column` is the text before it.
with (Path(__file__).parent / "findings_sources.csv").open(encoding="utf-8", newline="") as sources_file:
    SOURCES = list(csv.DictReader(sources_file))
FIRST_VALUE_HEADER = re.compile("n|MRCE|metric|Δ.*")  # the columns before it identify a row


def list_script_commands(stage, directory, tmp_path):
    """Return the output of SCRIPT when `python` is a stub that prints its arguments, separated by tabs."""
    stub = tmp_path / "python"
    stub.write_text("#!/bin/sh\nprintf '%s\\t' \"$@\"\necho\n")
    stub.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    output = subprocess.check_output([SCRIPT, stage, directory], env=environment, text=True)
    return [line.rstrip("\t").split("\t") for line in output.splitlines() if line]


def iter_cells(text):
    """Yield (title, row, column, content) for each value in the Markdown and plain-text tables of `text`."""
    lines = [line for line in text.splitlines() if not line.startswith(tuple("†‡§¶"))]
    for index, rule in enumerate(lines):
        if not re.fullmatch(r"[-|: ]*---[-|: ]*", rule):
            continue
        spans = [match.span() for match in re.finditer(r"[-:]+", rule)]
        title = "\n".join(lines[: index - 1]).rstrip().rpartition("\n\n")[2].replace("\n", " ")
        headers, *rows = (
            [line[start:end].strip(" *") for start, end in spans]
            for line in [lines[index - 1], *takewhile(bool, lines[index + 1 :])]
        )
        label_count = len(list(takewhile(lambda header: not FIRST_VALUE_HEADER.fullmatch(header), headers)))
        for cells in rows:
            for header, cell in list(zip(headers, cells, strict=True))[label_count:]:
                yield title, " / ".join(cells[:label_count]), header, cell.replace("*", "")


def find_figures(text, source):
    """Return every figure in `text` at the title, row and column of `source`."""
    if not source["row"]:
        return re.findall(f"{re.escape(source['column'])} ?({FIGURE})", " ".join(text.split()))
    return [
        content
        for title, row, column, content in iter_cells(text)
        if source["title"] in title and (row, column) == (source["row"], source["column"])
    ]


def assert_quoted_figures(source_name, text):
    sources = [source for source in SOURCES if source["source"] == source_name]
    assert sources
    mismatches = [
        (source, figures) for source in sources if (figures := find_figures(text, source)) != [source["figure"]]
    ]
    assert mismatches == []


def read_stored_reports():
    """Return the text of the bundled tuning summary and diagnoses, by source name."""
    [summary] = BUNDLED_DIRECTORY.rglob("summary.md")
    reports = {"tuning": summary.read_text(encoding="utf-8")}
    for size in ("256M", "500M"):
        [diagnosis] = BUNDLED_DIRECTORY.glob(f"diagnoses/*-{size}-*/*/diagnosis.json")
        reports[f"diagnosis-{size}"] = "\n".join(json.loads(diagnosis.read_bytes())["findings"])
    return reports


def test_every_quoted_figure_has_a_source():
    text = "".join((ROOT / name).read_text(encoding="utf-8") for name in ("README.md", "docs/findings.md"))
    quoted = re.findall(FIGURE, " ".join(text.replace("−", "-").split()))
    assert len(quoted) > 50
    assert quoted == [source["figure"] for source in SOURCES]
    assert {source["source"] for source in SOURCES} == {*TABLE_NAMES, *read_stored_reports(), "photographs"}


@pytest.mark.acceptance
@pytest.mark.parametrize("table_name", TABLE_NAMES)
def test_script_prints_quoted_figures(table_name, command, tmp_path):
    lines = list_script_commands("tables", BUNDLED_DIRECTORY, tmp_path)
    arguments = lines[lines.index([f"===== {table_name}"]) + 1]
    assert arguments[:2] == ["-m", "eval"]
    exit_code, stdout, stderr = command(*arguments[2:])
    assert exit_code == 0, stderr
    assert_quoted_figures(table_name, stdout)


def test_photograph_scores_contain_quoted_figures(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["score_photographs.py", str(BUNDLED_DIRECTORY / "photographs")])
    runpy.run_path(str(ROOT / "examples" / "score_photographs.py"), run_name="__main__")
    assert_quoted_figures("photographs", capsys.readouterr().out)


def test_photograph_splits_share_no_group():
    rows = list(csv.DictReader((BUNDLED_DIRECTORY / "photographs" / "splits.csv").read_text().splitlines()))
    train_groups, test_groups = (
        {re.sub(r"_\d+$", "", Path(row["source"]).stem) for row in rows if row["split"] == split}
        for split in ("train", "test")
    )
    assert len(rows) == 2 * (512 + 150)
    assert train_groups.isdisjoint(test_groups)


def test_stored_reports_contain_quoted_figures():
    for source_name, text in read_stored_reports().items():
        assert_quoted_figures(source_name, text)


def test_script_run_commands_are_valid(command, tmp_path, monkeypatch):
    parse_settings, output_directories = cli.options.parse_settings, set()

    def parse_and_exit(options):
        output_directories.add(parse_settings(options).output_dir)
        raise SystemExit(0)

    for module in (cli.evaluate, cli.diagnose, cli.explain, cli.predict, cli.tune):
        monkeypatch.setattr(module, "parse_settings", parse_and_exit)
    monkeypatch.chdir(tmp_path)
    commands = [
        *list_script_commands("runs", "study", tmp_path),
        *list_script_commands("photographs", "study", tmp_path),
        *list_script_commands("selective", "study", tmp_path),
    ]
    for arguments in commands:
        if arguments[:2] == ["-m", "eval"]:
            exit_code, _, stderr = command(*arguments[2:])
            assert exit_code == 0, stderr
    assert {path.parts[1] for path in output_directories if path.parts[0] == "study"} == {
        path.name for path in BUNDLED_DIRECTORY.iterdir()
    }


@pytest.mark.acceptance
def test_bundled_runs_show_until_first_user_run(tmp_path):
    catalog = Catalog(str(tmp_path))
    catalog.refresh_interval_seconds = 0
    for snapshot in (catalog.refresh_snapshot(), Catalog(str(BUNDLED_DIRECTORY)).refresh_snapshot()):
        boards = list(snapshot.boards.values())
        assert (snapshot.bundled, snapshot.skipped, len(boards[0].baseline_runs)) == (True, {}, 3)
        assert all(board.title.startswith("bundled") for board in boards)
        for board in boards:
            build = board.first.dataset.build
            assert board.is_published == (build is not None and build.seed == 0)
        assert format_ranking_csv(build_ranking(boards[0])).count("bundled") == 3
    assert len(catalog.load_predictions(next(iter(catalog.snapshot.boards.values())).first)) == 10_000
    store_run(tmp_path, rows := build_grid_rows(), rows["count"], "mine")
    [user_board] = catalog.refresh_snapshot().boards.values()
    assert (catalog.snapshot.bundled, user_board.first.model, "bundled" in user_board.title) == (False, "mine", False)


@pytest.mark.acceptance
def test_bundled_runs_are_small_and_verified():
    assert sum(path.stat().st_size for path in BUNDLED_DIRECTORY.rglob("*")) < 10e6
    # From the files, because `find_runs` rescores an outdated run in memory.
    assert {json.loads(path.read_bytes())["scorer_version"] for path in BUNDLED_DIRECTORY.rglob("run.json")} == {
        SCORER_VERSION
    }
    # The photographs are not bundled, so their rows cannot be checked here.
    run_paths = BUNDLED_DIRECTORY.rglob("run.json")
    drawn_directories = [path.parent for path in run_paths if "photographs" not in path.parts]
    assert not any(check_runs(drawn_directories).values())


def test_shipped_tunings_match_tuned_runs():
    [path] = BUNDLED_DIRECTORY.rglob("gains.safetensors")
    paths = [*path.parent.glob("gains*.safetensors"), *(ROOT / "tunings").glob("*/gains*.safetensors")]
    digests = {TunedStep.from_path(path).source_digest for path in paths}
    digests.add(open_tuning(ROOT / "tunings" / "selective-lora").digest)
    runs = [stored.run for stored in find_runs([BUNDLED_DIRECTORY]) if stored.run.tuning_method in ("gains", "lora")]
    assert len(digests) == 6
    assert {source for run in runs for source in run.sources} == digests
