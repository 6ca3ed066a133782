"""An intervention reaches every attention layer of every family, or the model is rejected."""

import pytest
import torch
from transformers import AutoConfig

from eval import Recorder, reweighted, reweighting
from eval.config import PromptSettings
from eval.hooks.context import disable_hooks
from eval.interventions.spec import build_validated_sweep, check_compatibility
from eval.models.architectures import DecoderSpec
from eval.models.processor import PromptProcessor
from tests.helpers.engine import (
    QUESTIONS,
    build_reference_inputs,
    create_image,
    create_jobs,
    create_test_engine,
    run_engine,
)
from tests.helpers.formulas import assert_matches_formula, create_amplify_formula, create_layer_rule
from tests.helpers.tiny_models import BUILDERS, create_tiny_model
from vlm_count.errors import UserError


@pytest.mark.parametrize("family", [name for name in BUILDERS if name != "mllama"])
def test_all_layers_changes_every_attention_module(family):
    model, processor = create_tiny_model(family)
    modules = [module for module in model.get_decoder().modules() if type(module).__name__.endswith("Attention")]
    changed_modules = []

    def compare_with_baseline(module, args, kwargs, output):
        with disable_hooks():
            baseline_output = module.forward(*args, **kwargs)
        if not torch.allclose(output[0], baseline_output[0], atol=1e-3):
            changed_modules.append(module)

    for module in modules:
        module.register_forward_hook(compare_with_baseline, with_kwargs=True)
    inputs = build_reference_inputs(processor, create_image((170, 90)), QUESTIONS[1])
    with torch.no_grad(), reweighted(model, "amplify:factor=9,layers=all"):
        model(**inputs, use_cache=False, logits_to_keep=1)
    assert len(modules) >= 2
    assert changed_modules == modules


def test_kv_sharing_layer_keeps_its_window():
    decoder = DecoderSpec.from_config(BUILDERS["gemma4"]()[0])
    assert (decoder.attention_layers, decoder.windows) == ([0, 1, 2, 3], [20, None, 20, None])
    assert DecoderSpec.from_config(AutoConfig.for_model("gemma3n")).attention_layers == list(range(35))


@pytest.mark.parametrize("share", ["prefix", "nothing"])
@pytest.mark.parametrize(
    "text_options",
    [
        {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3},
        {"use_bidirectional_attention": None, "sliding_window": 512, "final_logit_softcapping": 2.0},
        {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True},
    ],
    ids=["skippable layers before the producers", "causal", "no shared keys"],
)
def test_gemma4_architectures_equal_formula(text_options, share, monkeypatch):
    monkeypatch.setattr("eval.engine.prefill.MIN_SHARED_PASS_FRACTION", 0)
    model, processor = create_tiny_model("gemma4", **text_options)
    layer_count = model.config.text_config.num_hidden_layers
    rules = {
        reweighting("amplify", layers=f"{start}-"): create_layer_rule(
            range(start, layer_count), create_amplify_formula(2)
        )
        for start in range(layer_count)
    }
    engine = create_test_engine(model, processor, share=share, max_new_tokens=2)
    assert engine.cache_mode == share
    [job] = create_jobs([(170, 90)], QUESTIONS[:2], rules)
    for request, (_, logits) in run_engine(engine, [job]).items():
        assert_matches_formula(model, processor, job, request, logits, rules[request.intervention])


def test_recording_unequal_head_widths_is_rejected():
    engine = create_test_engine(
        *create_tiny_model("gemma4"), [Recorder("heads", "head_output", "last")], max_new_tokens=1
    )
    with pytest.raises(UserError, match=r"differs by layer: \[\(4, 16\), \(4, 32\)\]"):
        run_engine(engine, create_jobs([(170, 90)], QUESTIONS[:1]))


def test_decoder_hooks_are_removed():
    model, _ = create_tiny_model("gemma4")
    with reweighted(model, "amplify"):
        pass
    assert not model.get_decoder()._forward_pre_hooks


@pytest.mark.parametrize("layer_type", ["hybrid", "compressed_sparse_attention"])
def test_unsupported_layer_type_is_rejected(layer_type):
    config, _ = BUILDERS["gemma3"]()
    config.text_config.layer_types[2] = layer_type
    with pytest.raises(UserError, match=f"its layers of type {layer_type} are not supported"):
        check_compatibility(reweighting("amplify"), config)


def test_varying_head_count_is_rejected():
    with pytest.raises(UserError, match="num_attention_heads differs by layer"):
        check_compatibility(reweighting("amplify"), AutoConfig.for_model("dots3_note"))


@pytest.mark.parametrize(
    ("family", "spec", "is_new_run"),
    [
        ("gemma4", "amplify", True),
        ("gemma4", "pai", True),
        ("gemma4", "amplify:layers=0-1", False),
        ("gemma4", "vcd", False),
        ("molmo2", "amplify:queries=text", True),
        ("molmo2", "amplify", False),
        ("qwen3_5", "amplify:queries=text", False),
        ("gemma3", "amplify", False),
    ],
)
def test_only_corrected_interventions_change_run_id(family, spec, is_new_run):
    config, processor = BUILDERS[family]()
    intervention, *controls = build_validated_sweep([spec], True, PromptProcessor(processor, config, PromptSettings()))
    assert bool(intervention.digests) == is_new_run
    assert [control.digests for control in intervention.build_controls()] == [control.digests for control in controls]
