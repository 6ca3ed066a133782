"""Checkpoints in original formats compute the same as their authors' code."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from eval.config import Settings
from eval.hooks.recorders import create_attention_mass_recorder
from eval.interventions.spec import reweighting
from eval.models.converters import IMAGE_TOKENS
from eval.models.loader import open_model
from eval.models.processor import PromptProcessor
from tests.helpers.engine import assert_equals_reference, create_jobs, create_test_engine, encode_image
from tests.helpers.fake_hub import FakeRepo
from tests.helpers.original_checkpoints import (
    CASES,
    FIXTURES_DIRECTORY,
    STORED_PIXELS,
    STORED_POSITIONS,
    TOKENIZERS,
    create_noise_image,
    save_original,
)
from vlm_count.errors import UserError

INTERNVL, KIMI = PAPER_MODELS = ["internvl3-internlm3", "kimi-vl"]


@pytest.fixture
def create_original(tmp_path):
    """The checkpoints name remote code but contain none, so any attempt to run it fails."""
    return lambda name: save_original(name, tmp_path / name)


def open_checkpoint(directory, **options):
    return open_model(Settings(model=str(directory), device="cpu", **options))


@pytest.mark.parametrize("name", TOKENIZERS)
@torch.no_grad()
def test_outputs_match_original_code(create_original, name):
    handle, expected = (
        open_checkpoint(create_original(name)),
        load_file(FIXTURES_DIRECTORY / "checkpoints" / name / "expected.safetensors"),
    )
    model, tokenizer = handle.load(), handle.processor.tokenizer
    for case, (size, question, system_prompt) in enumerate(CASES):
        prompt_processor = PromptProcessor(
            handle.processor, handle.config, Settings(model=name, system_prompt=system_prompt)
        )
        inputs = (
            prompt_processor.build_batch([create_noise_image(size)], [question])
            if size
            else prompt_processor.build_text_only_prompt(question).inputs
        )
        assert inputs["input_ids"][0].tolist() == expected[f"{case}.ids"].tolist()
        assert question in tokenizer.decode(inputs["input_ids"][0])
        if size:
            pixels = inputs["pixel_values"].flatten()[STORED_PIXELS]
            torch.testing.assert_close(pixels, expected[f"{case}.pixels"], atol=1e-6, rtol=0)
        logits = model(**inputs).logits[0, STORED_POSITIONS]
        torch.testing.assert_close(logits, expected[f"{case}.logits"], atol=1e-4, rtol=0)
    assert tokenizer.eos_token_id == tokenizer.encode("<|im_end|>", add_special_tokens=False)[0]
    assert handle.config.dtype == torch.bfloat16


@pytest.mark.parametrize("name", PAPER_MODELS)
def test_prefix_cache_matches_reference(create_original, name):
    handle = open_checkpoint(create_original(name))
    model = handle.load()
    engine = create_test_engine(model, handle.processor)
    assert engine.cache_mode == "prefix"
    assert_equals_reference(engine, model, handle.processor, create_jobs([(170, 90), (60, 150)]))


@pytest.mark.parametrize("name", PAPER_MODELS)
def test_hub_checkpoint_supports_interventions(create_original, hub, name):
    hub.repos["model", f"authors/{name}"] = FakeRepo(
        commits=[{path.name: path.read_bytes() for path in create_original(name).iterdir()}]
    )
    handle = open_checkpoint(f"authors/{name}")
    engine = create_test_engine(handle.load(), handle.processor, [create_attention_mass_recorder(with_objects=True)])
    jobs = create_jobs(
        [(170, 90)], ["Count."], [None, reweighting("balance")], lambda size: encode_image(Image.new("L", size, 255))
    )
    recorded = {bool(result.request.intervention): result.arrays for result in engine.run_jobs(jobs)}
    [baseline], [balanced] = recorded[False].values(), recorded[True].values()
    assert baseline.shape == balanced.shape
    assert np.nanmax(abs(baseline - balanced)) > 0.05


@pytest.mark.parametrize(
    ("name", "dropped", "added", "message"),
    [
        (INTERNVL, "language_model.model.layers.1.attention.wqkv.weight", None, "lacks 3 of its model's weights"),
        (INTERNVL, None, "gating.0.weight", "has 1 weights that match no parameter.*such as gating.0.weight"),
        (INTERNVL, None, "language_model.model.layers.0.attention.wo.bias", "match no parameter"),
        (KIMI, "multi_modal_projector.pre_norm.bias", None, "lacks 1 of"),
        (KIMI, "language_model.model.layers.1.mlp.experts.11.down_proj.weight", None, "do not fit its config"),
        (KIMI, None, "vision_tower.encoder.blocks.2.norm0.weight", "match no parameter"),
    ],
)
def test_missing_or_unexpected_weight_is_rejected(create_original, name, dropped, added, message):
    path = create_original(name) / "model.safetensors"
    weights = {key: value for key, value in load_file(path).items() if key != dropped}
    save_file(weights | ({added: torch.zeros(48)} if added else {}), path, {"format": "pt"})
    handle = open_checkpoint(path.parent)
    conversions = repr(get_checkpoint_conversion_mapping(handle.config.model_type))
    with pytest.raises(UserError, match=message):
        handle.load()
    assert repr(get_checkpoint_conversion_mapping(handle.config.model_type)) == conversions


@pytest.mark.parametrize(
    ("name", "file", "old", "new", "message"),
    [
        (INTERNVL, "config.json", '"v2"', '"v1"', 'ps_version = "v1".*--base-url'),
        (INTERNVL, "config.json", "internvl2_5", "internlm2-chat", "template = "),
        (INTERNVL, "config.json", "InternLM2ForCausalLM", "GptOssForCausalLM", "llm_config.architectures = "),
        (INTERNVL, "tokenizer_config.json", "<IMG_CONTEXT>", "<other>", "lacks the token <IMG_CONTEXT>"),
        (KIMI, "config.json", "sigmoid", "softmax", "text_config.scoring_func = "),
        (KIMI, "preprocessor_config.json", '"pad_input": true', '"pad_input": false', "pad_input = false"),
    ],
)
def test_unsupported_variant_is_rejected_before_loading(create_original, name, file, old, new, message):
    path = create_original(name) / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        open_checkpoint(path.parent, trust_remote_code=True)


def test_adapter_on_original_is_rejected(create_original, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(create_original(KIMI))}))
    with pytest.raises(UserError, match="Merge the adapter"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("name", PAPER_MODELS)
def test_fine_tune_uses_base_processor(create_original, tmp_path, name):
    base, tuned = create_original(name), tmp_path / "tuned"
    tuned.mkdir()
    for file in ("config.json", "model.safetensors"):
        (base / file).rename(tuned / file)
    with pytest.raises(UserError, match="--processor"):
        open_checkpoint(tuned)
    handle = open_checkpoint(tuned, processor=str(base))
    assert handle.load().config.image_token_id == handle.processor.tokenizer.convert_tokens_to_ids(
        handle.processor.image_token
    )


def test_tokenizer_may_declare_image_tokens(create_original):
    path = create_original("internvl3_5-qwen3") / "tokenizer_config.json"
    before = open_checkpoint(path.parent).processor
    named = {"extra_special_tokens": IMAGE_TOKENS | {"video_token": "<quad>"}, **IMAGE_TOKENS}
    path.write_text(json.dumps(json.loads(path.read_text()) | named))
    inputs = {"images": create_noise_image((56, 56)), "text": "<IMG_CONTEXT> Is this a <video>?"}
    assert open_checkpoint(path.parent).processor(**inputs)["input_ids"] == before(**inputs)["input_ids"]


def test_moonshot_pre_tokenizer_matches_original(create_original):
    pieces = ["They're", " camel", "Case", " ", "123", "4", "是多少", " {", "5", "}\n", "\u0301", "Z"]
    text, splitter = (
        "".join(pieces),
        open_checkpoint(create_original(KIMI)).processor.tokenizer.backend_tokenizer.pre_tokenizer,
    )
    assert [text[start:end] for _, (start, end) in splitter.pre_tokenize_str(text)] == pieces
