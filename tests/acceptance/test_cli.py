"""The commands of `python -m eval`, as a user runs them."""

import os
import subprocess
import sys

import pytest
from transformers import GPT2Config

from eval.models import loader
from tests.conftest import shrink_main


@pytest.mark.parametrize("package", ["eval", "dataset_builder", "space"])
def test_help_imports_no_heavy_library(package):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", package, "--help"], capture_output=True, text=True
    )
    assert result.returncode == 0
    assert "Usage" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "datasets", "pandas", "gradio"}


@pytest.mark.slow
def test_first_run_builds_dataset_and_prints(command, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shrink_main(monkeypatch)
    code, out, err = command(
        "--model", checkpoint, "--limit", 12, "--max-new-tokens", 3, "--processor-arg", "do_resize=True"
    )
    assert code == 0
    assert "60/60" in err
    assert "question" in err
    for part in ["overall", "MRCE", "by factor", "by count_bucket", "P5", "Results: results/tiny-qwen/"]:
        assert part in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--limt", "3"], "--limit"),
        (["--limit", "0"], "Bad limit '0'"),
        (["--dtype", "half"], "'bfloat16'"),
        (["--device", "tpu9"], "device 'tpu9'"),
        (["--config", "mian"], "Did you mean 'main'"),
        (["--filter", "colour=red"], "Unknown column 'colour'"),
        (["--filter", "factor=shape"], "Unknown factor value 'shape'"),
        (["--processor-arg", "do_resise=false"], "Did you mean 'do_resize'"),
        (["--processor-arg", "do_resize"], "KEY=VALUE"),
        (["--processor-arg", "do_resize=flase"], "The processor fails"),
        (["--template-arg", "enable_thinkng=false"], "Did you mean 'enable_thinking'"),
        (["--revision", "v2"], "is a directory"),
        (["--dataset", "/no/such/path"], "/no/such/path"),
        (["--model", "/no/such/model"], "neither a directory nor a model on the Hub"),
        (["--reweight", "amplfy"], "Did you mean 'amplify'"),
        (["--reweight", "amplify:layers=4"], "layers 0 to 3"),
        (["--controls"], "needs --reweight"),
    ],
)
def test_invalid_option_fails_before_model_loads(
    command, checkpoint, dataset, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.setattr(loader, "_load_model", None)
    code, _, err = command("--model", checkpoint, "--dataset", dataset, "--output-dir", tmp_path / "out", *arguments)
    assert code != 0
    assert message in err
    assert len(err.splitlines()) < 10
    assert not (tmp_path / "out").exists()


def test_text_only_model_is_rejected(command, tmp_path):
    GPT2Config().save_pretrained(tmp_path)
    code, _, err = command("--model", tmp_path)
    assert code == 1
    assert "Text-only models cannot be evaluated" in err


@pytest.mark.slow
def test_sweep_corrects_for_earlier_runs(command, checkpoint, dataset, tmp_path):
    options = ["--model", checkpoint, "--dataset", dataset, "--limit", 1, "--max-new-tokens", 2]
    options += ["--output-dir", tmp_path]
    command(*options, "--reweight", "suppress")
    (corrupt_directory := next(tmp_path.iterdir()) / "broken").mkdir()
    (corrupt_directory / "run.json").write_text("{")
    code, out, _ = command(*options, "--reweight", "amplify")
    assert (code, "suppress:factor=0.5" in out, "amplify:factor=2" in out) == (0, True, True)
    assert "Holm" not in command(*options)[1]


def test_command_enables_huge_pages(command, monkeypatch):
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    assert command("--help")[0] == 0
    assert os.environ["THP_MEM_ALLOC_ENABLE"] == "1"
