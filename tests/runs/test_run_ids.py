"""A run holds only its model's replies, and none is omitted or recomputed without a notice."""

import resource
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForImageTextToText, AutoProcessor

from dataset_builder import build_dataset
from eval import check_runs, compare, evaluate_model, find_runs, push_runs, report, reweighted
from eval.engine.local import LocalEngine
from eval.metadata import RunSettings
from eval.runs.checkpoint import CheckpointWriter
from eval.runs.schema import compute_run_id
from eval.runs.store import find_run_files, get_run_path
from tests.helpers.engine import create_jobs, create_test_engine
from tests.helpers.stored_files import RUN_FORMAT_1
from vlm_count.errors import UserError

pytestmark = pytest.mark.slow
[RELEASED_RUN, _] = find_run_files(RUN_FORMAT_1 / "results").values()


@pytest.fixture
def loaded(checkpoint):
    return AutoModelForImageTextToText.from_pretrained(checkpoint), AutoProcessor.from_pretrained(checkpoint)


def get_replies(runs):
    return list(runs[-1].predictions["reply"])


def test_loaded_model_reruns_with_its_hooks(evaluate, loaded):
    model, processor = loaded
    first = evaluate(model, processor=processor)
    with model.lm_head.register_forward_hook(lambda module, inputs, logits: -logits):
        hooked = evaluate(model, processor=processor)
    assert get_replies(first) == get_replies(evaluate()) != get_replies(hooked)
    assert [runs[0].run.model for runs in (first, hooked)] == ["tiny-qwen"] * 2
    assert len(find_runs(first[0].folder.parent)) == 3
    with pytest.raises(UserError, match="needs its loaded processor"):
        evaluate_model(model)


def test_evaluation_inside_reweighted_context(evaluate, loaded):
    model, processor = loaded
    with reweighted(model, "amplify:factor=9"):
        inside = evaluate(model, processor=processor)
        with pytest.raises(UserError, match="Inside `reweighted`"):
            evaluate(model, processor=processor, reweight="focus")
        with pytest.raises(UserError, match="already being reweighted"), reweighted(model, "focus"):
            pass
    assert get_replies(inside) == get_replies(evaluate(reweight="amplify:factor=9")) != get_replies(evaluate())


def test_same_id_runs_with_different_names(evaluate, tmp_path, hub):
    names = ["基线", "微调", "a b", "a_b"]
    assert [evaluate(name=name, limit=1)[0].run.model for name in names] == names
    for text in (compare(tmp_path / "results"), report(tmp_path / "results", format="csv")):
        assert all(name in text for name in names)
    assert [line.split()[0] for line in push_runs(tmp_path / "results", "ada/results")] == ["Pushed"] * 4


@given(st.lists(st.text("aA_-/. 基微\0", min_size=1, max_size=120), min_size=2, max_size=2, unique=True))
def test_distinct_names_get_distinct_directories(names):
    paths = [get_run_path(RELEASED_RUN.model_copy(update={"model": name})) for name in names]
    assert paths[0] != paths[1]
    assert all(len(Path(path).parts) == 2 and len(path.encode()) < 255 and path[0] != "." for path in paths)


def test_copies_are_deduplicated_but_not_repeats(evaluate, tmp_path, capsys):
    [first], _ = evaluate(), evaluate(output_dir=tmp_path / "again")
    shutil.copytree(first.folder, tmp_path / "copy" / "run")
    capsys.readouterr()
    header = report([tmp_path / name for name in ("results", "again", "copy")], metrics="mrce", format="csv")
    assert f"is a copy of {first.folder}" in capsys.readouterr().err
    assert header.count(": mrce,") == 2


def test_new_settings_field_keeps_run_ids():
    class FutureSettings(RunSettings, frozen=True):
        temperature: float = 0

    run = RELEASED_RUN
    ids = [
        compute_run_id(FutureSettings(**dict(run.setup), temperature=value), run.dataset, None, []) for value in (0, 1)
    ]
    assert ids[0] == run.run_id != ids[1]


def test_new_run_describes_nearest_run(evaluate, monkeypatch, capsys):
    evaluate(dtype="bfloat16", limit=1)
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointWriter, "append_entry", None)
        with pytest.raises(TypeError):
            evaluate()
    monkeypatch.setattr("eval.engine.factory.version", lambda name: "9.9.9")
    capsys.readouterr()
    evaluate()
    err = capsys.readouterr().err
    assert f"(stopped after 0 replies), differs in: libraries torch ({torch.__version__.split('+')[0]}" in err
    assert "→ 9.9.9)" in err


@pytest.mark.parametrize("corrupt", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:100])])
def test_lost_predictions_are_generated_again(evaluate, capsys, corrupt):
    before = get_replies(runs := evaluate())
    corrupt(runs[0].folder / "predictions.parquet")
    assert get_replies(evaluate()) == before
    assert "Already finished" not in capsys.readouterr().err


def test_large_sweep_limits_open_files(evaluate, monkeypatch):
    monkeypatch.setattr("eval.runs.evaluate.MAX_CONCURRENT_RUNS", 5)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    open_count = len(list(Path("/dev/fd").iterdir()))
    # Without the limit on concurrent runs, each would hold two descriptors.
    specs = [f"amplify:factor={2 + step},queries=reply" for step in range(20)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_count + 25, limits[1]))
    try:
        runs = evaluate(reweight=specs, limit=1, filters="prompt_level=P1", max_new_tokens=1)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len({stored.run.run_id for stored in runs}) == len(specs) + 1


def test_preview_prints_before_model_loads(evaluate, monkeypatch, capsys):
    monkeypatch.setattr(LocalEngine, "__init__", None)
    with pytest.raises(TypeError):
        evaluate(filters="factor=baseline", batch_size=7)
    assert capsys.readouterr().err.splitlines()[:4] == [
        "Rows:     250 of the 10,000 in vlm-count/main, before the sample of 4 images",
        "Columns:  image = image, count = count, question = question, mask = mask",
        "Question: Count the number of distinct objects in this image. Answer the count within curly brackets, eg.{10} "
        "(true count: 1)",
        "Model:    cpu, float32, batch size 7",
    ]


def test_string_counts_as_single_argument(evaluate, dataset, tmp_path):
    [stored] = evaluate(filters="prompt_level=P1")
    results = str(tmp_path / "results")
    assert [run.folder for run in find_runs(results)] == [stored.folder]
    assert report(results, by="factor,level", metrics="mae") == report([results], ["factor", "level"], ["mae"])
    assert check_runs(results, dataset) == {stored.folder: []}
    assert [build.config for build in build_dataset(tmp_path / "built", configs="anchor")] == ["anchor"]


def test_gradients_stay_enabled_between_outputs(loaded):
    outputs = create_test_engine(*loaded).run_jobs(create_jobs([(60, 60)]))
    assert [torch.is_grad_enabled() for _ in outputs] == [True] * 3
