"""SIGKILL before each write or request, and at random moments: no finished work is lost, no partial file read."""

import json
import random
import shutil
from itertools import count

import pandas as pd
import pytest
from datasets import load_dataset

from dataset_builder import build_dataset
from dataset_builder.card import read_builds
from eval.analysis.common import get_stage_directory
from eval.analysis.tune.loss import PREFILL_STAGE
from eval.runs.checkpoint import CHECKPOINT_FILE_PATTERN, CheckpointWriter, iter_entries, read_checkpoint
from eval.runs.store import read_run
from tests.helpers.fake_hub import FakeRepo
from tests.helpers.fault_injection import measure_duration, run_until_killed, shrink_main_to_one_count
from tests.helpers.simulated_runs import build_grid_rows, store_run
from vlm_count.errors import UserError

pytestmark = pytest.mark.acceptance
RANDOM_KILL_COUNT = 3  # for each command, in addition to one kill before every write
LORA_TABLE = "t/report/replies.csv"
SMALL_IMAGE_SIZE = {"shortest_edge": 3136, "longest_edge": 3136}
SMALL_IMAGE_ARGUMENT = f"--processor-arg=size={json.dumps(SMALL_IMAGE_SIZE)}"


def iter_kills(package, arguments, directory, reset_state, hub=None):
    """Call `reset_state`, run the command, kill it and yield, once for each moment."""
    reset_state()
    duration, generator = measure_duration(package, arguments, directory, hub_url=hub), random.Random(0)
    for step in count():
        reset_state()
        if run_until_killed(package, arguments, directory, hub, step=step):
            assert step > 5
            break
        yield
    kill_count = 0
    while kill_count < RANDOM_KILL_COUNT:
        reset_state()
        if not run_until_killed(package, arguments, directory, hub, seconds=generator.uniform(0, duration)):
            kill_count += 1
            yield


def list_files(directory):
    return {file.relative_to(directory) for file in directory.rglob("*") if file.is_file() and file.name != ".lock"}


def test_killed_rebuild_is_atomic(tmp_path, monkeypatch):
    shrink_main_to_one_count(monkeypatch)
    directory, builds = tmp_path / "out", {seed: tmp_path / f"seed-{seed}" for seed in (1, 2)}
    for seed, path in builds.items():
        build_dataset(path, seed=seed)

    def reset_state():
        shutil.rmtree(directory, ignore_errors=True)
        shutil.copytree(builds[1], directory)

    def load_rows(build_directory):
        return load_dataset(str(build_directory), split="test", streaming=True).select_columns("centers").to_list()

    expected, observed_seeds = {seed: load_rows(path) for seed, path in builds.items()}, set()
    for _ in iter_kills("dataset_builder", ["--out", directory, "--seed", 2], directory, reset_state):
        build = read_builds(directory)["main"]
        observed_seeds.add(build.seed)
        assert (directory / build.data_file).read_bytes() == (builds[build.seed] / build.data_file).read_bytes()
        assert load_rows(directory) == expected[build.seed]
        build_dataset(directory, seed=2)
        assert list_files(directory) == list_files(builds[2])
    assert observed_seeds == {1, 2}


def test_partial_first_build_is_rejected(evaluate, tmp_path):
    directory = tmp_path / "out"
    for step in count():
        shutil.rmtree(directory, ignore_errors=True)
        arguments = ["--out", directory, "--config", "main", "--config", "anchor"]
        assert not run_until_killed("dataset_builder", arguments, directory, step=step)
        if len(list(directory.glob("*/*.parquet"))) == 2:
            break
    with pytest.raises(FileNotFoundError, match="unfinished"):
        load_dataset(str(directory), streaming=True)
    with pytest.raises(UserError, match="unfinished"):
        evaluate(dataset=directory)


def test_killed_sweep_resumes_to_same_result(evaluate, checkpoint, tmp_path, monkeypatch):
    shrink_main_to_one_count(monkeypatch)
    build_dataset(tmp_path / "data", seed=1)
    directory, options = (
        tmp_path / "results",
        {"dataset": tmp_path / "data", "reweight": ["amplify"], "batch_size": 4, "limit": 2},
    )
    options["share"] = "nothing"  # which needs no parity check at each start
    options["processor_args"] = {"size": SMALL_IMAGE_SIZE}
    fresh = {stored.run.run_id: stored for stored in evaluate(**options, output_dir=tmp_path / "fresh")}
    arguments = ["--model", checkpoint, "--dataset", tmp_path / "data", "--limit", 2, "--max-new-tokens", 4]
    arguments += ["--reweight", "amplify", "--batch-size", 4, "--share", "nothing", "--output-dir", directory]
    arguments.append(SMALL_IMAGE_ARGUMENT)
    appended_entries, append_entry = [], CheckpointWriter.append_entry
    monkeypatch.setattr(
        CheckpointWriter,
        "append_entry",
        lambda writer, entry: appended_entries.append(entry) or append_entry(writer, entry),
    )

    for _ in iter_kills("eval", arguments, directory, lambda: shutil.rmtree(directory, ignore_errors=True)):
        kept = 0
        for run_directory in directory.glob("*/*"):
            finished = (run_directory / "run.json").exists()
            kept += len(read_run(run_directory).predictions) if finished else len(read_checkpoint(run_directory))
        appended_entries.clear()
        for stored in evaluate(**options):
            pd.testing.assert_frame_equal(stored.predictions, fresh[stored.run.run_id].predictions)
            assert stored.run.metrics == fresh[stored.run.run_id].run.metrics
        assert kept + len(appended_entries) == 20
        assert list_files(directory) == list_files(tmp_path / "fresh")


@pytest.mark.parametrize("pull_request", [[], ["--create-pr"]])
def test_killed_push_resumes_without_duplicates(hub, command, tmp_path, pull_request):
    rows, results = build_grid_rows(range(1, 11)), tmp_path / "results"
    for model in ("first", "second"):
        store_run(results, rows, rows["count"], model)
    local = {path.as_posix(): (results / path).read_bytes() for path in list_files(results)}
    arguments = ["push", results, "--push-to-hub", "ada/results", "--include-private", *pull_request]

    def reset_state():
        with hub.lock:
            hub.repos["dataset", "ada/results"] = FakeRepo()

    for _ in iter_kills("eval", arguments, tmp_path, reset_state, hub.url):
        assert command(*arguments)[0] == 0
        repo = hub.repos["dataset", "ada/results"]
        states = [state for _, state in repo.pull_requests] if pull_request else repo.commits[1:]
        assert [{path: content for path, content in state.items() if "/" in path} for state in states] == [local]


def list_stored_entries(directory):
    """Return the checkpoint directory and id of every entry, with duplicates. `tune` deletes its prefill stage."""
    checkpoint_directories = {file.parent for file in directory.rglob(CHECKPOINT_FILE_PATTERN)}
    checkpoint_directories -= {get_stage_directory(path.parent, PREFILL_STAGE) for path in checkpoint_directories}
    return [(path, entry["id"]) for path in checkpoint_directories for entry in iter_entries(path)]


@pytest.mark.parametrize(
    ("arguments", "out", "table"),
    [
        (["diagnose", "--counts=1-8", "--layouts=1", "--only=patching,heads,blind"], ".", "knockouts.csv"),
        (["tune", "--limit=8", "--steps=12"], "gains.safetensors", "gains.report/gains.csv"),
        (["tune", "--limit=8", "--steps=2", "--test-limit=4", "--method=lora", "--no-side-effects"], "t", LORA_TABLE),
    ],
    ids=["diagnose", "gains file", "tuning directory"],
)
def test_killed_analysis_resumes_to_same_result(arguments, out, table, checkpoint, tmp_path):
    def build_command(directory):
        stored = ["--output-dir", directory / "results"] if arguments[0] == "diagnose" else []
        return "eval", [
            *arguments,
            "--model",
            checkpoint,
            "--max-new-tokens=3",
            SMALL_IMAGE_ARGUMENT,
            "--out",
            directory / out,
            *stored,
        ]

    fresh, killed = tmp_path / "fresh", tmp_path / "killed"
    duration, generator = measure_duration(*build_command(fresh), fresh), random.Random(0)
    kept = set()
    for moment in [
        *({"step": generator.randrange(5, 30)} for _ in range(2)),
        *({"seconds": duration * generator.uniform(0.2, 0.6)} for _ in range(2)),
        {},
    ]:
        has_finished = run_until_killed(*build_command(killed), killed, **moment)
        entries = list_stored_entries(killed)
        assert kept <= set(entries)
        kept = set(entries)
        assert len(entries) == len(kept), "an entry was computed twice"
    assert has_finished
    assert len(kept) == len(list_stored_entries(fresh)) > 8
    pd.testing.assert_frame_equal(pd.read_csv(killed / table), pd.read_csv(fresh / table), atol=1e-3)
