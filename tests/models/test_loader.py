"""Loading full checkpoints, adapters and remote code."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.random_qwen import QWEN_TOKENS, train_tokenizer
from eval.models import loader
from tests.helpers.engine import assert_equals_reference, create_jobs, create_test_engine
from vlm_count.errors import UserError

NEW_IDS = [len(train_tokenizer(QWEN_TOKENS)) + index for index in range(2)]


def get_replies(runs):
    return list(runs[0].predictions["reply"])


@pytest.mark.slow
def test_adapter_loads_from_directory_or_memory(evaluate, checkpoint, tmp_path):
    torch.manual_seed(0)
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_alpha=32)
    adapted = peft.get_peft_model(AutoModelForImageTextToText.from_pretrained(checkpoint), lora)
    adapted.save_pretrained(tmp_path / "adapter")
    processor = AutoProcessor.from_pretrained(checkpoint)
    from_directory, in_memory = evaluate(tmp_path / "adapter"), evaluate(adapted, processor=processor)
    with adapted.disable_adapter():
        assert get_replies(evaluate(adapted, processor=processor)) == get_replies(evaluate())
    merged = evaluate(adapted.merge_and_unload(), processor=processor)
    assert get_replies(from_directory) == get_replies(in_memory) == get_replies(merged) != get_replies(evaluate())
    assert from_directory[0].run.setup.engine_path == "prefix"


def test_sharded_model_matches_reference(checkpoint, tmp_path):
    device_map = {"model.visual": "cpu", "lm_head": "cpu"}
    device_map |= {f"model.language_model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")}
    device_map |= {f"model.language_model.layers.{index}": "disk" if index > 1 else "cpu" for index in range(4)}
    sharded = AutoModelForImageTextToText.from_pretrained(checkpoint, device_map=device_map, offload_folder=tmp_path)
    processor = AutoProcessor.from_pretrained(checkpoint)
    engine = create_test_engine(sharded, processor)
    assert engine.cache_mode == "prefix"
    assert_equals_reference(engine, AutoModelForImageTextToText.from_pretrained(checkpoint), processor, create_jobs())


@pytest.mark.slow
def test_remote_code_requires_trust(evaluate, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    directory, marker = tmp_path / "old-vlm", tmp_path / "ran"
    directory.mkdir()
    remote_classes = {"AutoConfig": "old.Config", "AutoModelForImageTextToText": "old.Model"}
    (directory / "config.json").write_text(json.dumps({"model_type": "old_vlm", "auto_map": remote_classes}))
    (directory / "old.py").write_text(f"open({str(marker)!r}, 'w').close()\nfrom transformers import RemovedLongAgo\n")
    with pytest.raises(UserError, match="--trust-remote-code"):
        evaluate(directory)
    assert not marker.exists()
    with pytest.raises(UserError, match=r"(?s)RemovedLongAgo.*--base-url"):
        evaluate(directory, trust_remote_code=True)
    assert marker.exists()


@pytest.mark.slow
@pytest.mark.parametrize("trusted", [False, True])
def test_unusable_remote_code_suggests_server(evaluate, tmp_path, trusted):
    remote_classes = {"AutoConfig": "old.Config", "AutoModelForCausalLM": "old.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "old_vlm", "auto_map": remote_classes}))
    with pytest.raises(UserError, match="--base-url") as error:
        evaluate(tmp_path, trust_remote_code=trusted)
    assert "--trust-remote-code" not in str(error.value)


@pytest.mark.slow
def test_missing_weights_are_rejected(evaluate, checkpoint, tmp_path):
    weights = shutil.copytree(checkpoint, tmp_path / "partial") / "model.safetensors"
    save_file({k: v for k, v in load_file(weights).items() if "layers.1.mlp" not in k}, weights, {"format": "pt"})
    with pytest.raises(UserError, match="lacks 3 of its model's weights"):
        evaluate(weights.parent)


@pytest.mark.parametrize(("device", "dtype"), [("cpu", "float32"), ("cuda", "bfloat16"), ("mps", "bfloat16")])
def test_default_device_and_dtype(checkpoint, tmp_path, monkeypatch, device, dtype):
    AutoModelForImageTextToText.from_pretrained(checkpoint, dtype="bfloat16").save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    monkeypatch.setattr(torch.mps, "is_available", lambda: device != "cpu")
    handle = loader.open_model(loader.ModelSettings(model=str(tmp_path), processor=str(checkpoint)))
    assert (handle.device, handle.dtype) == (device, dtype)


def train_adapter_with_new_tokens(checkpoint, directory, save_tables="auto", **lora):
    """Save an adapter trained after adding tokens, as trainers do: with a tokenizer but no processor."""
    torch.manual_seed(0)
    model, processor = (
        auto_class.from_pretrained(checkpoint) for auto_class in (AutoModelForImageTextToText, AutoProcessor)
    )
    processor.tokenizer.add_tokens([f"<new{index}>" for index in range(2)])
    model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **lora))
    adapted.save_pretrained(directory, save_embedding_layers=save_tables)
    processor.tokenizer.save_pretrained(directory)
    return adapted.eval(), processor


@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"save_tables": True},
        {"trainable_token_indices": {"embed_tokens": NEW_IDS, "lm_head": NEW_IDS}},
    ],
)
def test_resized_vocabulary_matches_trained_model(checkpoint, tmp_path, options):
    trained, processor = train_adapter_with_new_tokens(checkpoint, tmp_path, **options)
    handle = loader.open_model(loader.ModelSettings(model=str(tmp_path), device="cpu"))
    jobs = create_jobs([(56, 56)], ["Count <new0> and <new1>.", "Count"])
    assert_equals_reference(create_test_engine(handle.load(), handle.processor), trained, processor, jobs)


def test_adapter_may_drop_padding_rows(checkpoint, tmp_path):
    padded = AutoModelForImageTextToText.from_pretrained(checkpoint)
    padded.resize_token_embeddings(NEW_IDS[-1] + 64, mean_resizing=False)
    padded.save_pretrained(shutil.copytree(checkpoint, tmp_path / "base"))
    trained, processor = train_adapter_with_new_tokens(tmp_path / "base", tmp_path / "adapter", save_tables=True)
    handle = loader.open_model(loader.ModelSettings(model=str(tmp_path / "adapter"), device="cpu"))
    assert_equals_reference(
        create_test_engine(handle.load(), handle.processor), trained, processor, create_jobs([(56, 56)], ["<new1>"])
    )


@pytest.mark.slow
def test_added_tokens_require_saved_weights(evaluate, checkpoint, tmp_path):
    train_adapter_with_new_tokens(checkpoint, tmp_path / "adapter", save_tables=False, modules_to_save=["embed_tokens"])
    with pytest.raises(UserError, match="adds 2 tokens to its base model, but does not hold both"):
        evaluate(tmp_path / "adapter")


@pytest.mark.slow
def test_missing_base_model_is_reported(evaluate, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(tmp_path / "gone")}))
    with pytest.raises(UserError, match=r"correct base_model_name_or_path .*gone is neither a directory") as error:
        evaluate(tmp_path)
    assert "login" not in str(error.value)
