"""Complete runs: what they store, what they reuse, and how they resume."""

import errno
import json
import os
import shutil
import signal
import time

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoModelForImageTextToText, AutoProcessor

from eval import Recorder, compare, evaluate_model
from eval.config import ResultSettings, Settings
from eval.engine.local import LocalEngine
from eval.runs.checkpoint import CheckpointWriter, read_checkpoint
from tests.helpers.engine import create_image, encode_image, generate_reference, open_image
from tests.helpers.fault_injection import fork_process, run_main
from vlm_count.errors import UserError
from vlm_count.files import lock_directory

pytestmark = pytest.mark.slow


@pytest.fixture
def requests(monkeypatch):
    """Return the list of every request that the engine completes."""
    completed_requests, run_jobs = [], LocalEngine.run_jobs

    def record_requests(self, jobs):
        for reply in run_jobs(self, jobs):
            completed_requests.append(reply.request)
            yield reply

    monkeypatch.setattr(LocalEngine, "run_jobs", record_requests)
    return completed_requests


def test_run_stores_reference_replies(evaluate, dataset, checkpoint, tmp_path):
    [stored] = evaluate()
    assert stored.folder == tmp_path / "results" / "tiny-qwen" / stored.run.run_id
    rows = pd.read_parquet(stored.folder / "predictions.parquet")
    assert list(rows.columns[:5]) == ["id", "reply", "prediction", "status", "count"]
    assert len(rows) == 20
    model, processor = (
        AutoModelForImageTextToText.from_pretrained(checkpoint),
        AutoProcessor.from_pretrained(checkpoint),
    )
    source = pq.read_table(next(dataset.glob("main/*.parquet")), filters=[("id", "in", list(rows["id"][::3]))])
    for row, reply in zip(source.to_pylist(), rows["reply"][::3], strict=True):
        assert reply == generate_reference(model, processor, open_image(row["image"]["bytes"]), row["question"], 4)[0]
    text = (stored.folder / "run.json").read_text()
    assert json.loads(text).keys() >= {"format_version", "model", "reweight", "metrics", "breakdowns", "per_layout"}
    assert str(tmp_path.parent) not in text


def test_custom_name_prompts_and_processor_are_recorded(evaluate, checkpoint, tmp_path, requests):
    weights_only = tmp_path / "checkpoint-500"
    shutil.copytree(checkpoint, weights_only, ignore=shutil.ignore_patterns("*processor*", "tokenizer*", "chat*"))
    with pytest.raises(UserError, match="--processor"):
        evaluate(weights_only)
    [stored] = evaluate(
        weights_only, processor=checkpoint, name="../custom", system_prompt="Be exact.", instruction="Digits only."
    )
    run = stored.run
    assert (run.model, run.origin.model, run.origin.processor) == ("../custom", "checkpoint-500", "tiny-qwen")
    assert (run.setup.system_prompt, run.dataset.instruction) == ("Be exact.", "Digits only.")
    assert stored.folder.resolve().parent.parent == tmp_path / "results"
    assert "Count the number of distinct objects in this image. Digits only." in {
        request.question for request in requests
    }


def test_finished_run_loads_no_model(evaluate, monkeypatch):
    [first] = evaluate()
    monkeypatch.setattr(LocalEngine, "__init__", None)
    assert evaluate(batch_size=3)[0].run == first.run


RUN_ID_SETTINGS = {
    "max_new_tokens": 3,
    "dtype": "bfloat16",
    "share": "image",
    "system_prompt": "",
    "instruction": "",
    "processor_args": {"size": {"shortest_edge": 3136, "longest_edge": 9000}},
    "template_args": {"enable_thinking": True},
    "filters": ["prompt_level=P1"],
    "limit": 2,
    "prompts": "paraphrases",
    "follow_up": False,
    "probabilities": True,
    "record_attention": True,
    "record": Recorder("state", "layer_input", "last"),
    "reweight": "amplify",
}
# These affect the run id through the content that they refer to, which other tests vary.
CONTENT_SETTINGS = {
    *("model", "revision", "processor", "dataset", "config", "split", "columns", "class_names", "group_pattern"),
    *("sam", "base_url", "request_args", "device", "max_count", "tuned"),
}
NEUTRAL_SETTINGS = {
    *("name", "trust_remote_code", "parser", "controls", "run_broken", "batch_size", "api_key_env"),
    *("assume_same_model", "also_without_example", *ResultSettings.model_fields),
}


def test_reply_affecting_settings_change_run_id(evaluate):
    assert set(Settings.model_fields) == {*RUN_ID_SETTINGS, *CONTENT_SETTINGS, *NEUTRAL_SETTINGS}, (
        "classify a new setting here"
    )
    changes = [{}, *({name: value} for name, value in RUN_ID_SETTINGS.items())]
    assert len({evaluate(**{"limit": 1} | change)[-1].run.run_id for change in changes}) == len(changes)


def test_run_id_follows_weight_content(evaluate, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("eval.models.checkpoints.MIN_BYTES_TO_CACHE_HASH", 0)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path / "assets")
    copy = shutil.copytree(checkpoint, tmp_path / "copy")
    before = evaluate(copy, limit=1)[0].run.run_id
    assert before == evaluate(limit=1)[0].run.run_id
    weights = copy / "model.safetensors"
    stat, content = weights.stat(), bytearray(weights.read_bytes())
    content[-4] ^= 1
    weights.write_bytes(content)
    os.utime(weights, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert evaluate(copy, limit=1)[0].run.run_id != before


@pytest.mark.parametrize("column", ["image", "mask", "count", "question"])
def test_run_id_follows_row_content(evaluate, dataset, tmp_path, column):
    file = tmp_path / "rows.parquet"
    table = next(pq.ParquetFile(next(dataset.glob("main/*.parquet"))).iter_batches(5))

    def compute_run_id(rows):
        pq.write_table(pa.Table.from_pylist(rows, table.schema), file)
        return evaluate(dataset=str(file))[0].run.run_id

    rows = table.to_pylist()
    before = compute_run_id(rows)
    rows[3]["image"] = {"bytes": encode_image(open_image(rows[3]["image"]["bytes"]).convert("RGBA")), "path": None}
    assert compute_run_id(rows) == before, "the same pixels, stored another way"
    rows[3][column] = {"count": 2, "question": "?"}.get(
        column, {"bytes": encode_image(create_image((512, 512))), "path": None}
    )
    assert compute_run_id(rows) != before


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_interrupted_run_resumes_to_same_result(evaluate, tmp_path, requests, error):
    [fresh] = evaluate(output_dir=tmp_path / "fresh")
    append_entry, written = CheckpointWriter.append_entry, []

    def fail_eighth_append(self, entry):
        if len(written) == 7:
            self._file.write(json.dumps(entry).encode()[:25])
            raise error
        written.append(entry["id"])
        append_entry(self, entry)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CheckpointWriter, "append_entry", fail_eighth_append)
        with pytest.raises(type(error)):
            evaluate()
    assert not list((tmp_path / "results").rglob("run.json"))
    requests.clear()
    [resumed] = evaluate()
    assert sorted(written + [request.id for request in requests]) == sorted(fresh.predictions["id"])
    pd.testing.assert_frame_equal(resumed.predictions, fresh.predictions)
    assert resumed.run.metrics == fresh.run.metrics
    assert not list(resumed.folder.glob("journal*"))


@pytest.mark.acceptance
def test_killed_process_releases_lock_and_resumes(evaluate, dataset, checkpoint, tmp_path, requests):
    arguments = ["--model", checkpoint, "--dataset", dataset, "--limit", 12, "--max-new-tokens", 4, "--batch-size", 2]
    arguments += ["--output-dir", tmp_path / "results"]
    with fork_process(run_main, "eval", arguments) as process:
        while not any(file.stat().st_size for file in tmp_path.rglob("journal*")):
            assert process.is_alive()
            time.sleep(0.01)
        os.kill(process.pid, signal.SIGSTOP)
        with pytest.raises(UserError, match="Another process is writing"):
            evaluate(limit=12)
    stored_entries = read_checkpoint(next(tmp_path.rglob("journal*")).parent)
    [resumed] = evaluate(limit=12)
    assert 0 < len(stored_entries) == 60 - len(requests)
    pd.testing.assert_frame_equal(resumed.predictions, evaluate(limit=12, output_dir=tmp_path / "fresh")[0].predictions)


def test_lock_is_released_after_block(tmp_path):
    with lock_directory(tmp_path), pytest.raises(UserError, match="Another process"), lock_directory(tmp_path):
        pass
    with lock_directory(tmp_path):
        assert (tmp_path / ".lock").exists()


def test_released_checkpoint_format_resumes(evaluate, requests):
    [finished] = evaluate(limit=1)
    first_id, *other_ids = finished.predictions["id"]
    for name in ("run.json", "predictions.parquet"):
        (finished.folder / name).unlink()
    (finished.folder / "journal-0123456789ab.jsonl").write_text(
        f'{{"id": "{first_id}", "reply": "{{7}}", "cut_off": false}}\n{{"id": "{other_ids[0]}", "rep'
    )
    requests.clear()
    [resumed] = evaluate(limit=1)
    assert (resumed.predictions["prediction"][0], sorted(request.id for request in requests)) == (7, sorted(other_ids))


def test_extended_sweep_computes_only_new_runs(evaluate, requests):
    baseline, first = evaluate(reweight=["amplify"])
    requests.clear()
    runs = evaluate(reweight=["amplify:factor=2.0,layers=all", "mask"], controls=True)
    assert [stored.run for stored in runs[:2]] == [baseline.run, first.run]
    assert len(requests) == 20 * (len(runs) - 2)
    assert [(stored.run.role, stored.run.uses_ground_truth) for stored in runs[1:]] == [
        *[("reweighting", False), ("reweighting", True)],
        *[("control", False)] * 2,
        *[("control", True)] * 3,
    ]
    assert first.run.control_ids == [stored.run.run_id for stored in runs[3:5]]
    assert {stored.run.baseline_id for stored in runs[1:]} == {baseline.run.run_id}
    assert evaluate()[0].run == baseline.run


def test_half_precision_sweep_adds_noise_floor(evaluate):
    runs = evaluate(reweight=["amplify"], dtype="bfloat16")
    assert [stored.run.role for stored in runs] == ["baseline", "reweighting", "noise floor"]
    assert "bfloat16 rounding alone flips" in compare(stored.folder for stored in runs)


def test_docstring_lists_every_option():
    for name in Settings.model_fields.keys() - {"model", "processor"}:
        assert f"    {name}: {Settings.model_fields[name].description}" in evaluate_model.__doc__
    assert not hasattr(evaluate_model, "__signature__")
