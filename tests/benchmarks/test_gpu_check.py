"""`make gpu-check` and its goal benchmark, without a GPU."""

import os
from types import SimpleNamespace

import pytest
import torch

from benchmarks import goal, gpu_check
from benchmarks.workloads import REHEARSAL


def test_gpu_check_fails_without_cuda(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="CUDA is not available, so nothing was checked"):
        gpu_check.main(tmp_path / "report.txt")
    assert not list(tmp_path.iterdir())


def test_gpu_test_file_exists():
    assert (gpu_check.ROOT / gpu_check.GPU_TEST_FILE).is_file()


@pytest.mark.slow
def test_report_redacts_paths_and_user_names(monkeypatch, tmp_path):
    (tmp_path / gpu_check.GPU_TEST_FILE).parent.mkdir(parents=True)
    (tmp_path / gpu_check.GPU_TEST_FILE).write_text(
        "def test_good(): pass\ndef test_bad(): raise OSError('ada cannot read /home/ada/secret.bin')"
    )
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks" / "__init__.py").touch()
    (tmp_path / "benchmarks" / "goal.py").write_text("print('self-check: fine')\nraise SystemExit('no ' + __file__)")
    device = SimpleNamespace(name="NVIDIA H100", total_memory=80 << 30, major=9, minor=0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: device)
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    monkeypatch.setenv("LOGNAME", "ada")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    with pytest.raises(SystemExit, match="1"):
        gpu_check.main(tmp_path / "report.txt")
    _, versions, gpu_line, *lines = (tmp_path / "report.txt").read_text().splitlines()
    assert "transformers 5." in versions
    assert gpu_line.startswith("card: NVIDIA H100, 80 GiB, compute capability 9.0, driver ")
    assert lines == [
        "tests: 1 FAILED, 1 passed",
        "  test_bad: OSError: NAME cannot read PATH",
        "self-check: fine",
        "benchmark: FAILED: exit code 1: no PATH",
    ]


def test_benchmark_timeout_is_reported(monkeypatch):
    monkeypatch.setattr(gpu_check, "BENCHMARK_TIMEOUT_SECONDS", 0)
    assert gpu_check.run_benchmark("rehearsal", dict(os.environ)).lines == ["benchmark: FAILED: stopped after 0 s"]


@pytest.mark.acceptance
def test_goal_benchmark_runs_rehearsal_workload():
    report = dict(line.split(": ", 1) for line in goal.run_goal_benchmark(REHEARSAL))
    assert report["self-check"].startswith("within 0.2% of the logits' spread, in float32; ")
    assert "; cache mode prefix; " in report["self-check"]
    assert report["benchmark"].startswith("4 questions in ")
    assert report["reference loop"].startswith("2 questions in ")


def test_goal_result_extrapolates_partial_run():
    assert goal.format_goal_result(10_000, 59.0) == "10,000 questions in 59.0 s; the goal of 60 s on an H100 is met"
    assert goal.format_goal_result(2_500, 50.0).endswith(
        "so about 200 s for 10,000; the goal of 60 s on an H100 is not met"
    )
