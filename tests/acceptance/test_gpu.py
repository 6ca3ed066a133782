"""Tests that need a GPU. `python -m benchmarks.gpu_check --rehearse` runs their code on the CPU."""

import os

import numpy as np
import pandas as pd
import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForImageTextToText, AutoProcessor

from eval import diagnose, explain, reweighted, tune
from eval.interventions.gains import GAINS, read_gains
from eval.interventions.spec import build_sweep
from tests.helpers.engine import (
    QUESTIONS,
    assert_equals_reference,
    build_reference_inputs,
    create_image,
    create_jobs,
    create_self_check,
    create_test_engine,
    run_engine,
)
from tests.helpers.engine_faults import STRICT, assert_catches_faults
from tests.helpers.synthetic_model import COUNTS, create_synthetic_model
from tests.helpers.tiny_models import BUILDERS, MAX_CACHE_MODES, create_tiny_model

DEVICE = os.environ.get("VLM_COUNT_TEST_DEVICE", "cuda")
DEVICES = ("cpu", DEVICE)
SMALL_IMAGE_OPTIONS = {
    "dtype": "float32",
    "processor_args": {"size": {"shortest_edge": 112 * 112, "longest_edge": 112 * 112}},
}
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@pytest.fixture
def full_float32():
    """By default a GPU rounds a float32 convolution's inputs to 11 bits, which moves logits past these tolerances."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("family", BUILDERS)
@pytest.mark.usefixtures("full_float32")
def test_float32_equals_reference(family):
    model, processor = create_tiny_model(family)
    engine = create_test_engine(model.to(DEVICE), processor)
    assert engine.cache_mode == MAX_CACHE_MODES.get(family, "prefix")
    assert_equals_reference(engine, model, processor, create_jobs()[1:3])


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "internvl", "smolvlm", "gemma3"])
def test_bfloat16_self_check_detects_faults(family):
    model, processor = create_tiny_model(family)
    assert_catches_faults(create_self_check(model.to(DEVICE, torch.bfloat16), processor), family)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_interventions_match_cpu(dtype):
    model, processor = create_tiny_model("qwen2_5_vl")
    jobs = create_jobs(reweightings=[None, *build_sweep(["amplify", "focus", "balance:heads=1"], with_controls=False)])
    expected = run_engine(create_test_engine(model, processor), jobs)
    engine = create_test_engine(model.to(DEVICE, dtype), processor)
    assert engine.cache_mode == "prefix"
    for request, (_, logits) in run_engine(engine, jobs).items():
        assert (logits[0].float().cpu() - expected[request][1][0]).std() < 0.15 * expected[request][1][0].std()


def test_attention_never_uses_cudnn():
    model, processor = create_tiny_model("qwen2_5_vl")
    engine = create_test_engine(model.to(DEVICE, torch.bfloat16), processor)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        list(engine.run_jobs(create_jobs()[:1]))
    kernels = {event.key for event in profiler.key_averages() if event.key.startswith("aten::_scaled_dot_product")}
    assert kernels
    assert not [name for name in kernels if "cudnn" in name]


def test_offloaded_head_stays_in_half_precision(checkpoint, tmp_path):
    device_map = {"model": 0, "lm_head": "cpu"} if DEVICE == "cuda" else {"model": "cpu", "lm_head": "disk"}
    model = AutoModelForImageTextToText.from_pretrained(
        checkpoint, dtype="bfloat16", device_map=device_map, offload_folder=tmp_path
    )
    engine = create_test_engine(model, AutoProcessor.from_pretrained(checkpoint))
    assert (engine.cache_mode, engine.self_check.split("; ")[0]) == ("prefix", STRICT)
    assert {logits.dtype for _, logits in run_engine(engine, create_jobs()).values()} == {torch.bfloat16}


def test_default_device_is_gpu(evaluate):
    assert evaluate()[0].run.setup.device == DEVICE


def assert_tables_agree(expected, actual):
    assert len(expected)
    pd.testing.assert_frame_equal(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("share", ["prefix", "nothing"])
@pytest.mark.usefixtures("full_float32")
def test_sweep_rows_match_cpu(evaluate, share):
    options = {"reweight": ["amplify", "focus", "balance:layers=late", "published"], "controls": True, "limit": 1}
    options |= {"record_attention": True, "probabilities": share == "prefix", "share": share, "run_broken": True}
    on_cpu, on_gpu = (evaluate(device=device, **options | SMALL_IMAGE_OPTIONS) for device in DEVICES)
    assert {stored_run.run.setup.device for stored_run in on_gpu} == {DEVICE}
    for expected, actual in zip(on_cpu, on_gpu, strict=True):
        assert_tables_agree(*(stored_run.predictions.drop(columns="run_id") for stored_run in (expected, actual)))


@pytest.mark.parametrize("spec", ["amplify", "balance", "pai", "vcd", "var:tau=15"])
@pytest.mark.usefixtures("full_float32")
def test_reweighted_logits_match_cpu(spec):
    model, processor = create_tiny_model("qwen2_5_vl")
    logits = []
    for device in DEVICES:
        with reweighted(model.to(device), spec):
            inputs = build_reference_inputs(processor, create_image((170, 90)), QUESTIONS[1]).to(device)
            output = model.generate(**inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
        logits.append(torch.cat(output.logits).cpu())
    torch.testing.assert_close(*logits, atol=1e-3, rtol=1e-3)


@pytest.mark.usefixtures("full_float32")
def test_explain_maps_match_cpu(checkpoint, dataset, forced_count_reply):
    options = {"dataset": dataset, "id": "n05-0-object_color-red-P3", "max_new_tokens": 4}
    [expected], [actual] = (
        explain(checkpoint, device=device, **options | SMALL_IMAGE_OPTIONS).panels for device in DEVICES
    )
    np.testing.assert_allclose(actual.attention, expected.attention, atol=1e-5)
    np.testing.assert_allclose(actual.relevance, expected.relevance, atol=1e-5, rtol=1e-3)


@pytest.mark.usefixtures("full_float32")
def test_diagnosis_tables_match_cpu(tmp_path):
    model, processor = create_synthetic_model()
    expected, actual = (
        diagnose(model.to(device), processor, out=tmp_path / str(index), counts=COUNTS, layouts=1).tables
        for index, device in enumerate(DEVICES)
    )
    for name in ("lens", "patching", "knockouts"):
        assert_tables_agree(expected[name], actual[name])


@pytest.mark.usefixtures("full_float32")
def test_tuned_gains_match_cpu(checkpoint, tmp_path, small_transfer_set):
    options = {"limit": 8, "steps": 2, "max_new_tokens": 3}
    expected, actual = (
        read_gains(
            tune(checkpoint, out=tmp_path / f"{index}.safetensors", device=device, **options | SMALL_IMAGE_OPTIONS).file
        )
        for index, device in enumerate(DEVICES)
    )
    assert expected.tensors[GAINS].any()
    torch.testing.assert_close(actual.tensors[GAINS], expected.tensors[GAINS], atol=1e-3, rtol=1e-2)
