"""The CPU optimizations change no result."""

from unittest.mock import Mock

import pytest
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.peers import count_flops
from eval.compat import get_half_precision_checks
from eval.engine import cpu_kernels, vision
from eval.engine import local as engine_module
from eval.engine.cpu_kernels import _Float32MatmulMode, _OneDnnMode
from eval.engine.inputs import prepare_job
from eval.engine.types import GenerationRequest, Job
from eval.models.architectures import get_family
from tests.helpers.engine import (
    QUESTIONS,
    assert_equals_reference,
    create_image,
    create_jobs,
    create_test_engine,
    encode_image,
)
from tests.helpers.tiny_models import create_tiny_model


@pytest.mark.parametrize(
    ("family", "pixel_values"),
    [
        *((family, 1) for family in ("smolvlm", "idefics3", "internvl", "llava_next", "llava_onevision")),
        ("smolvlm", 10**9),
        ("internvl", 10**9),
    ],
)
def test_equal_tiles_are_encoded_once(family, pixel_values, monkeypatch):
    monkeypatch.setattr(vision, "PIXEL_VALUES_PER_THREAD", pixel_values)
    model, processor = create_tiny_model(family)
    engine, tiles = create_test_engine(model, processor), []
    blank_image = Image.new("RGB", (240, 120), "white")
    image = blank_image.copy()
    image.paste(create_image((20, 20)), (4, 4))
    jobs = [Job(encode_image(variant), [GenerationRequest("0", QUESTIONS[1])]) for variant in (image, blank_image)]
    tower = getattr(model.base_model, get_family(model.config).tile_tower)
    first = next(module for module in tower.modules() if isinstance(module, torch.nn.Conv2d))
    first.register_forward_pre_hook(lambda _, inputs: tiles.append(len(inputs[0])))
    assert_equals_reference(engine, model, processor, jobs)
    *actual, first_reference, second_reference = tiles
    assert sum(actual) < first_reference + second_reference


def test_tile_tower_states_are_contiguous():
    model, processor = create_tiny_model("smolvlm")
    engine, contiguous = create_test_engine(model, processor), []
    layer = model.base_model.vision_model.encoder.layers[0]
    layer.register_forward_pre_hook(lambda _, inputs: contiguous.append(inputs[0].is_contiguous()))
    list(engine.run_jobs(create_jobs()[:1]))
    assert set(contiguous) == {True}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_float32_matmul_rounds_once(dtype):
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(64, 32, dtype=dtype), torch.randn(2, 20, 64).to(dtype)
    attend = torch.nn.functional.scaled_dot_product_attention
    bias = torch.randn(20, 20).to(dtype)
    with torch.no_grad(), _Float32MatmulMode(dtype):
        results = layer(inputs), attend(inputs, inputs, inputs, attn_mask=bias)
    double_inputs = inputs.double()
    for result, exact in zip(
        results,
        (layer.double()(double_inputs), attend(double_inputs, double_inputs, double_inputs, bias.double())),
        strict=True,
    ):
        torch.testing.assert_close(result, exact.to(dtype))


needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def assert_per_head_equals_fused(query, key, value, **options):
    attend = torch.nn.functional.scaled_dot_product_attention
    with torch.no_grad(), torch.profiler.profile() as profiler, _OneDnnMode(with_attention=True):
        result = attend(query, key, value, **options)
    assert not [event for event in profiler.key_averages() if "scaled_dot_product" in event.key]
    rounding = {"atol": 0.02, "rtol": 0.02} if query.dtype == torch.bfloat16 else {}
    torch.testing.assert_close(result, attend(query, key, value, **options), **rounding)


@needs_onednn
@pytest.mark.parametrize(
    "options", [{}, {"scale": 0.3, "dropout_p": 0.0}, {"is_causal": True}, {"is_causal": True, "enable_gqa": True}]
)
def test_per_head_attention_equals_fused(options):
    torch.manual_seed(0)
    query = torch.randn(2, 1100, 4, 16).transpose(1, 2)
    key, value = torch.randn(2, 2, 2 if "enable_gqa" in options else 4, 1100, 16)
    assert_per_head_equals_fused(query, key, value, **options)


@needs_onednn
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(2, 1, 400, 500), (2, 6, 400, 500), (1, 1, 400, 500), (2, 1, 1, 500), (400, 500)])
@pytest.mark.parametrize("is_bias", [False, True])
def test_per_head_attention_applies_mask(dtype, shape, is_bias):
    if dtype == torch.bfloat16 and not get_half_precision_checks()[dtype]():
        pytest.skip("this CPU's matrix products are upcast to float32")
    torch.manual_seed(0)
    query, (key, value) = torch.randn(2, 6, 400, 16).to(dtype), torch.randn(2, 2, 2, 500, 16).to(dtype)
    mask = (torch.rand(shape) < 0.8).tril(100)
    mask[..., 3:7, :] = False  # padding has no visible key
    mask[..., 341:, :] = False  # nor has a whole block of queries
    if is_bias:
        mask = torch.where(mask, torch.randn(shape), -torch.inf).to(dtype)
    assert_per_head_equals_fused(query, key, value, attn_mask=mask, enable_gqa=True)


@needs_onednn
@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl", "gemma3"])
@pytest.mark.parametrize("share", ["prefix", "nothing"])
@pytest.mark.slow
def test_per_head_attention_gives_reference_logits(family, share, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "MIN_SCORES_FOR_PER_HEAD_ATTENTION", 1)
    monkeypatch.setattr(cpu_kernels, "ROWS_PER_BLOCK", 24)
    monkeypatch.setattr(engine_module, "enable_fast_kernels", lambda _: _OneDnnMode(with_attention=True))
    model, processor = create_tiny_model(family)
    engine = create_test_engine(model, processor, share=share)
    assert engine.cache_mode == share
    assert_equals_reference(engine, model, processor, create_jobs([(170, 90), (60, 60)], QUESTIONS))


@needs_onednn
@pytest.mark.parametrize("frozen", [True, False])
def test_fast_kernels_preserve_gradients(frozen):
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(16, 24).requires_grad_(not frozen), torch.randn(1, 2, 600, 16, requires_grad=True)

    def compute_gradients():
        states = layer(inputs)
        loss = torch.nn.functional.scaled_dot_product_attention(states, states, states).square().mean()
        return torch.autograd.grad(loss, [inputs] if frozen else [inputs, *layer.parameters()])

    with _OneDnnMode(with_attention=True):
        actual = compute_gradients()
    torch.testing.assert_close(actual, compute_gradients())


@needs_onednn
@pytest.mark.parametrize(
    ("instruction_set", "vendor", "shape", "row_count", "uses_onednn"),
    [
        ("AVX2", "AMD", (512, 1024), 1, True),
        ("AVX2", "AMD", (512, 512), 64, False),
        ("AVX2", "Intel", (512, 1024), 64, False),
        ("AVX512", "AMD", (512, 1024), 1, False),
        ("AVX512", "Intel", (16, 16), 64, True),
    ],
)
def test_linear_kernel_follows_cpu_and_shape(instruction_set, vendor, shape, row_count, uses_onednn, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instruction_set)
    monkeypatch.setattr(cpu_kernels, "get_cpu_vendor", lambda: vendor)
    monkeypatch.setattr(cpu_kernels, "apply_mkldnn_linear", kernel := Mock(wraps=cpu_kernels.apply_mkldnn_linear))
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(*shape), torch.randn(1, row_count, shape[0])
    model = Mock(device=inputs.device, dtype=inputs.dtype, parameters=lambda: [torch.empty(10**6)])
    with torch.no_grad(), cpu_kernels.enable_fast_kernels(model):
        actual = layer(inputs)
    assert kernel.called == uses_onednn
    torch.testing.assert_close(actual, layer(inputs))


def test_benchmark_flop_count_matches_torch():
    model, processor = create_tiny_model("smolvlm")
    engine = create_test_engine(model, processor, max_new_tokens=1, share="nothing")
    model.set_attn_implementation("eager")  # whose products the counter sees
    [job] = create_jobs([(170, 90)], QUESTIONS[:1])
    with torch.backends.mkldnn.flags(enabled=False), FlopCounterMode(display=False) as counter:  # it misses oneDNN
        replies = list(engine.run_jobs([job]))
    image, text = prepare_job(job, engine.prompt_processor), model.config.text_config
    masked_out = 2 * text.num_hidden_layers * text.hidden_size * len(image.requests[0].prompt.ids) ** 2
    counted = counter.get_total_flops() - counter.get_flop_counts()["Global"][torch.ops.aten.convolution] - masked_out
    assert count_flops(model, image, replies) == pytest.approx(counted, rel=0.05)
