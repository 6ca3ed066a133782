"""The start-up parity check, and the selection of a cache mode."""

import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from eval.engine import batch, local, startup
from tests.helpers.engine import create_jobs, create_self_check, create_test_engine, run_engine
from tests.helpers.engine_faults import (
    STRICT,
    assert_catches_faults,
    inject_mask_fault,
    inject_pixel_fault,
    inject_position_fault,
)
from tests.helpers.tiers import assign_family_tiers
from tests.helpers.tiny_models import BUILDERS, MAX_CACHE_MODES, create_tiny_model

CHECKED_FAMILIES = [family for family in BUILDERS if family != "mllama"]


def get_parity_summary(engine):
    """Return the first part of the stored summary. The image sensitivity check gives the second."""
    return engine.self_check.split("; ")[0]


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *assign_family_tiers(CHECKED_FAMILIES, torch.bfloat16),
        ("qwen3_vl", torch.float16),
        ("smolvlm", torch.float32),
    ],
)
@pytest.mark.slow
def test_self_check_detects_injected_faults(family, dtype):
    model, processor = create_tiny_model(family)
    assert_catches_faults(create_self_check(model.to(dtype), processor), family)


@pytest.mark.parametrize("family", assign_family_tiers(CHECKED_FAMILIES))
@pytest.mark.slow
def test_bfloat16_model_stays_in_bfloat16(family):
    model, processor = create_tiny_model(family)
    engine = create_test_engine(model.to(torch.bfloat16), processor)
    assert (engine.cache_mode, get_parity_summary(engine)) == (MAX_CACHE_MODES.get(family, "prefix"), STRICT)
    for _, logits in run_engine(engine, create_jobs()[:1]).values():
        assert logits.isfinite().all()
        assert torch.equal(logits, logits.bfloat16().to(logits.dtype))


@pytest.mark.parametrize(
    ("inject_fault", "cache_mode", "summary"),
    [
        (inject_position_fault, "image", STRICT),
        (inject_pixel_fault, "nothing", "no faster path passed, so nothing is shared"),
    ],
)
def test_fault_selects_next_cache_mode(inject_fault, cache_mode, summary, monkeypatch, capsys):
    inject_fault(monkeypatch)
    engine = create_test_engine(*create_tiny_model("qwen2_5_vl"))
    assert (engine.cache_mode, get_parity_summary(engine)) == (cache_mode, summary)
    assert engine.cache_mode_failures["prefix"].startswith("its logits are off by")
    assert cache_mode not in engine.cache_mode_failures
    assert "Not sharing the prefix between questions, which is slower: its logits are off" in capsys.readouterr().err


def test_internal_error_is_raised(monkeypatch):
    monkeypatch.setattr(batch, "build_attention_mask", None)
    with pytest.raises(TypeError, match="bug in vlm-count"):
        create_test_engine(*create_tiny_model("llava"))


def test_kernel_error_falls_back_with_traceback(monkeypatch, capsys):
    monkeypatch.setattr(batch, "build_attention_mask", lambda *_: torch.ones(2) + torch.ones(3))
    assert create_test_engine(*create_tiny_model("llava")).cache_mode == "image"
    assert "Traceback" in capsys.readouterr().err


def test_uncached_mode_skips_parity_check(monkeypatch):
    monkeypatch.setattr(startup, "SelfCheck", None)
    assert create_test_engine(*create_tiny_model("llava"), share="nothing").cache_mode == "nothing"


@pytest.mark.parametrize(("family", "cache_mode"), [("paligemma", "image"), ("mllama", "nothing")])
def test_unlisted_model_gets_exact_cache_mode(family, cache_mode, monkeypatch):
    model, processor = create_tiny_model(family)
    monkeypatch.setattr(local, "list_cache_modes", lambda *_: ["prefix", "image", "nothing"])
    assert create_test_engine(model, processor).cache_mode == cache_mode


def get_dtypes(model):
    return {name: tensor.dtype for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("offloaded", ["lm_head", "model.language_model"])
@pytest.mark.slow
def test_offloaded_weights_stay_in_half_precision(checkpoint, tmp_path, offloaded):
    device_map = dict.fromkeys(["model.visual", "model.language_model", "lm_head"], "cpu") | {offloaded: "disk"}
    load, processor = AutoModelForImageTextToText.from_pretrained, AutoProcessor.from_pretrained(checkpoint)
    load(checkpoint, dtype="bfloat16").save_pretrained(tmp_path / "half")
    resident_model, offloaded_model = (
        load(tmp_path / "half"),
        load(tmp_path / "half", device_map=device_map, offload_folder=tmp_path),
    )
    engine, jobs = create_test_engine(offloaded_model, processor), create_jobs()[:1]
    assert (engine.cache_mode, get_parity_summary(engine), get_dtypes(offloaded_model)) == (
        "prefix",
        STRICT,
        get_dtypes(resident_model),
    )
    expected = run_engine(create_test_engine(resident_model, processor), jobs)
    assert all(torch.equal(logits, expected[request][1]) for request, (_, logits) in run_engine(engine, jobs).items())


def emulate_8_bit_layers(model, bitsandbytes_state=False):
    """As bitsandbytes does: biases are recast in place, and inputs are rounded in a way that depends on the batch."""

    def forward(layer, inputs):
        if layer.bias is not None:
            layer.bias.data = layer.bias.data.to(inputs.dtype)
        step = inputs.abs().max() / 127
        return torch.nn.functional.linear((inputs / step).round() * step, layer.weight, layer.bias)

    for layer in model.model.language_model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = partial(forward, layer)
            if bitsandbytes_state:
                maxima = layer.weight.data.float().abs().amax(dim=1)
                integers = (127 * layer.weight.data / maxima[:, None]).round().to(torch.int8)
                layer.state = SimpleNamespace(CB=integers, SCB=maxima)
    model.is_quantized = True


@pytest.mark.slow
def test_bitsandbytes_8_bit_is_checked_strictly():
    model, processor = create_tiny_model("qwen2_5_vl")
    emulate_8_bit_layers(model.to(torch.bfloat16), bitsandbytes_state=True)
    original_dtypes = get_dtypes(model)
    assert_catches_faults(create_self_check(model, processor), "qwen2_5_vl")
    assert get_dtypes(model) == original_dtypes
    assert not any(layer._forward_hooks for layer in model.modules() if hasattr(layer, "state"))


def reject_float32(model):
    def raise_on_float32(_, args):
        if args[0].dtype == torch.float32:
            raise RuntimeError("this kernel takes only bfloat16")

    model.lm_head.register_forward_pre_hook(raise_on_float32)
    # Its kernels also round differently for each shape, as a GPU's do.
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + 0.03 * torch.randn_like(logits))


@pytest.mark.parametrize(
    ("make_noisy", "dtype", "cause"),
    [
        (emulate_8_bit_layers, "float32", "its weights are quantized"),
        (reject_float32, "bfloat16", "takes only bfloat16"),
    ],
)
@pytest.mark.slow
def test_noisy_model_gets_looser_tolerance(make_noisy, dtype, cause, capsys):
    model, processor = create_tiny_model("qwen2_5_vl")
    make_noisy(model.to(torch.bfloat16))
    original_dtypes, engine = get_dtypes(model), create_test_engine(model, processor)
    assert (engine.cache_mode, get_dtypes(model)) == ("prefix", original_dtypes)
    assert re.fullmatch(
        rf"within [\d.]+% of the logits' spread, in {dtype}, loosened to .*", get_parity_summary(engine)
    )
    assert re.search(f"looser than the usual 0.2%, because .*{cause}", capsys.readouterr().err)
    for inject_fault in (inject_position_fault, inject_mask_fault):
        with pytest.MonkeyPatch.context() as patch:
            inject_fault(patch)
            assert create_test_engine(model, processor).cache_mode == "image"


def test_unexplained_noise_keeps_strict_tolerance():
    model, processor = create_tiny_model("qwen2_5_vl")
    emulate_8_bit_layers(model)
    model.is_quantized = False
    engine = create_test_engine(model, processor)
    assert (engine.cache_mode, get_parity_summary(engine)) == ("image", STRICT)
