"""Each checkpoint layout that trainers save gives the trained model's logits, or an error that names the cause."""

import json
import re
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor, GenerationConfig

from eval.config import ModelSettings, PromptSettings
from eval.models.checkpoints import _compute_directory_digest
from eval.models.loader import open_model
from eval.models.processor import PromptProcessor
from tests.helpers.engine import build_reference_inputs, create_image, create_jobs, create_test_engine
from tests.helpers.fake_hub import FakeRepo
from tests.helpers.tiny_models import create_tiny_model
from vlm_count.errors import UserError

ADAPTER_WEIGHTS = "adapter_model.safetensors"
SMALL_SIZE = {"shortest_edge": 3136, "longest_edge": 9000}


def train_adapter(base, directory, model=None, **lora_options):
    """Save a LoRA adapter with non-zero weights, and return the PEFT model."""
    torch.manual_seed(0)
    options = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | lora_options
    trained = peft.get_peft_model(
        model or AutoModelForImageTextToText.from_pretrained(base), peft.LoraConfig(**options)
    )
    perturb_parameters(trained, "modules_to_save|magnitude")
    trained.save_pretrained(directory)
    return trained.eval()


def perturb_parameters(model, pattern):
    parameters = {name: value.data for name, value in model.named_parameters() if re.search(pattern, name)}
    for value in parameters.values():
        value += 0.1 * torch.randn_like(value)
    return parameters


def open_checkpoint(location, **options):
    return open_model(ModelSettings(model=str(location), device="cpu", **options))


@torch.no_grad()
def compute_logits(model, processor):
    return model(**build_reference_inputs(processor, create_image((170, 150)), "Count")).logits


def assert_trained_logits(location, trained, processor=None):
    handle = open_checkpoint(location)
    expected = compute_logits(trained, processor or handle.processor)
    torch.testing.assert_close(compute_logits(handle.load(), handle.processor), expected, atol=1e-3, rtol=1e-3)
    return handle


def compute_untagged_digest(adapter, base):
    """Return the weights digest that stored runs have for an adapter."""
    return f"{_compute_directory_digest(adapter)}+{_compute_directory_digest(base)}"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def update_tensors(path, update):
    save_file(update({key: value.clone() for key, value in load_file(path).items()}), path, {"format": "pt"})


def convert_to_transformers_4(directory):
    def rename_key(key):
        return key.replace("model.language_model.", "model.").replace("model.model.visual.", "model.visual.")

    update_tensors(directory / ADAPTER_WEIGHTS, lambda saved: {rename_key(key): value for key, value in saved.items()})


def test_ordinary_checkpoints_keep_their_digests(checkpoint, tmp_path):
    trained = train_adapter(checkpoint, tmp_path)
    convert_to_transformers_4(tmp_path)
    trained.config.use_cache = False
    trained.config.save_pretrained(tmp_path)
    AutoProcessor.from_pretrained(checkpoint).tokenizer.save_pretrained(tmp_path)
    for name in ("optimizer.pt", "scheduler.pt", "rng_state_0.pth", "training_args.bin"):
        (tmp_path / name).write_bytes(b"training state")
    handle, full = assert_trained_logits(tmp_path, trained), open_checkpoint(checkpoint)
    assert handle.weights_digest == compute_untagged_digest(tmp_path, checkpoint)
    assert (
        handle.processor_digest == full.processor_digest == full.weights_digest == _compute_directory_digest(checkpoint)
    )


@pytest.mark.parametrize("use_dora", [False, True])
def test_merged_adapter_is_not_reapplied(checkpoint, tmp_path, use_dora):
    trained = train_adapter(checkpoint, tmp_path, use_dora=use_dora, modules_to_save=["merger"])
    assert_trained_logits(tmp_path, trained)
    merged = trained.merge_and_unload()
    merged.save_pretrained(tmp_path)
    assert assert_trained_logits(tmp_path, merged).weights_digest != _compute_directory_digest(tmp_path)


def test_bfloat16_merge_is_detected(checkpoint, tmp_path):
    merged = train_adapter(checkpoint, tmp_path, lora_alpha=1).merge_and_unload()
    merged.bfloat16().save_pretrained(tmp_path)
    assert not hasattr(open_checkpoint(tmp_path).load(), "peft_config")


def test_unmerged_adapter_is_applied(checkpoint, tmp_path):
    directory = shutil.copytree(checkpoint, tmp_path / "both")
    assert_trained_logits(directory, train_adapter(checkpoint, directory))


def test_unrelated_full_weights_are_rejected(checkpoint, tmp_path):
    train_adapter(checkpoint, tmp_path)
    create_tiny_model("qwen2_5_vl", seed=1)[0].save_pretrained(tmp_path)
    with pytest.raises(UserError, match="neither those of the base model nor those with the adapter merged"):
        open_checkpoint(tmp_path).load()
    for base in (tmp_path / "deleted", tmp_path):
        update_json(tmp_path / "adapter_config.json", base_model_name_or_path=str(base))
        with pytest.raises(UserError, match=r"If it is merged, remove adapter_config\.json"):
            open_checkpoint(tmp_path)


def test_merge_without_extra_tensors_is_rejected(checkpoint, tmp_path):
    merged = train_adapter(checkpoint, tmp_path).merge_and_unload()
    merged.save_pretrained(tmp_path)
    save_file(perturb_parameters(merged, "merger"), tmp_path / "vit.safetensors")
    with pytest.raises(UserError, match=r"differ from the trained value of model\.visual\.merger"):
        open_checkpoint(tmp_path).load()


@pytest.mark.parametrize(
    ("file_name", "pattern"),
    [
        ("vit.safetensors", r"\.visual\."),
        ("non_lora_state_dict.bin", r"^(?!.*(lora_|modules_to_save))"),
        ("projector.pt", "merger"),
    ],
)
def test_extra_tensor_files_are_loaded_and_hashed(checkpoint, tmp_path, file_name, pattern):
    trained = train_adapter(checkpoint, tmp_path, modules_to_save=["lm_head"])
    save = save_file if file_name.endswith(".safetensors") else torch.save
    digests = set()
    for _ in range(2):
        save(perturb_parameters(trained, pattern), tmp_path / file_name)
        digests |= {assert_trained_logits(tmp_path, trained).weights_digest}
    assert len(digests) == 2
    assert compute_untagged_digest(tmp_path, checkpoint) not in digests


def test_peft_state_dict_may_duplicate_adapter(checkpoint, tmp_path):
    trained = train_adapter(checkpoint, tmp_path, modules_to_save=["lm_head"])
    torch.save(trained.state_dict(), tmp_path / "pytorch_model.bin")
    assert_trained_logits(tmp_path, trained)
    perturb_parameters(trained, "lora_A")
    torch.save(trained.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="differs from the one in another file"):
        open_checkpoint(tmp_path)


def test_tied_embedding_stays_tied(checkpoint, tmp_path):
    base = shutil.copytree(checkpoint, tmp_path / "base")
    update_json(base / "config.json", tie_word_embeddings=True)
    update_tensors(base / "model.safetensors", lambda saved: {k: v for k, v in saved.items() if "lm_head" not in k})
    trained = train_adapter(base, tmp_path / "adapter")
    torch.save(perturb_parameters(trained, "embed_tokens"), tmp_path / "adapter" / "non_lora_state_dict.bin")
    assert_trained_logits(tmp_path / "adapter", trained)


def test_hub_adapter_loads_extra_files(checkpoint, tmp_path, hub):
    directory = tmp_path / "adapter"
    trained = train_adapter(checkpoint, directory)
    save_file(perturb_parameters(trained, "merger"), directory / "vit.safetensors")
    repo = hub.repos["model", "ada/adapter"] = FakeRepo(commits=[read_files(directory)])
    assert_trained_logits("ada/adapter", trained)
    merged = trained.merge_and_unload()
    merged.save_pretrained(directory)
    repo.commits.append(read_files(directory))
    assert_trained_logits("ada/adapter", merged)


@pytest.mark.parametrize(
    ("current_options", "saved_options"),
    [
        (
            {"target_modules": r".*(language_model.*q_proj|visual.*qkv)"},
            {"target_modules": ["attn.qkv", *(f"model.layers.{index}.self_attn.q_proj" for index in range(4))]},
        ),
        ({"target_modules": r".*language_model.*up_proj"}, {"target_modules": r"^model.*up_proj"}),
        (
            {"alpha_pattern": {"language_model.layers.1.self_attn.q_proj": 64}},
            {"alpha_pattern": {"model.layers.1.self_attn.q_proj": 64}},
        ),
        ({"modules_to_save": ["language_model.norm"]}, {"modules_to_save": ["model.norm"]}),
    ],
)
def test_transformers_4_module_paths_are_translated(checkpoint, tmp_path, current_options, saved_options):
    trained = train_adapter(checkpoint, tmp_path, **current_options)
    convert_to_transformers_4(tmp_path)
    update_json(tmp_path / "adapter_config.json", **saved_options)
    assert assert_trained_logits(tmp_path, trained).weights_digest != compute_untagged_digest(tmp_path, checkpoint)


def test_transformers_4_llava_paths_are_translated(tmp_path):
    for part in create_tiny_model("llava"):
        part.save_pretrained(tmp_path / "base")
    adapter = tmp_path / "adapter"
    trained = train_adapter(tmp_path / "base", adapter, target_modules=r".*\.0\.self_attn\.q_proj")

    def rename_key(key):
        key = key.replace("model.language_model.", "language_model.model.")
        return key.replace("model.vision_tower.", "vision_tower.vision_model.")

    update_tensors(adapter / ADAPTER_WEIGHTS, lambda saved: {rename_key(key): value for key, value in saved.items()})
    pattern = r"(language_model\.model|vision_tower\.vision_model).*\.0\.self_attn\.q_proj"
    update_json(adapter / "adapter_config.json", target_modules=pattern)
    assert_trained_logits(adapter, trained)


def test_saved_model_config_is_applied(checkpoint, tmp_path):
    config = AutoModelForImageTextToText.from_pretrained(checkpoint).config
    config.text_config.rope_parameters["rope_theta"] = 5.0
    model = AutoModelForImageTextToText.from_pretrained(checkpoint, config=config)
    trained = train_adapter(checkpoint, tmp_path, model)
    config.save_pretrained(tmp_path)
    assert assert_trained_logits(tmp_path, trained).weights_digest != compute_untagged_digest(tmp_path, checkpoint)


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (
            lambda saved: saved | {"base_model.model.counter.weight": torch.ones(2)},
            "match no parameter.*such as counter",
        ),
        (lambda saved: {key: torch.empty(0) for key in saved}, "empty tensor for .*lora_.*ZeRO-3"),
        (lambda saved: saved | {"base_model.model.lm_head.weight": torch.empty(0)}, "empty tensor for lm_head"),
        (lambda saved: {}, "contains no tensors"),
        (lambda saved: {key: value for key, value in saved.items() if ".1." not in key}, "lacks 4 of"),
        (lambda saved: {key: value[:3] for key, value in saved.items()}, r"shape is \[3, 64\] and not \[8, 64\]"),
    ],
)
def test_invalid_adapter_tensors_are_rejected(checkpoint, tmp_path, update, message):
    train_adapter(checkpoint, tmp_path)
    update_tensors(tmp_path / ADAPTER_WEIGHTS, update)
    with pytest.raises(UserError, match=message):
        open_checkpoint(tmp_path).load()


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"lm_head.weight": torch.empty(0)}, "empty tensor for lm_head.*ZeRO-3"),
        ({"gate": torch.ones(2)}, "match no parameter"),
    ],
)
def test_invalid_full_weights_are_rejected(checkpoint, tmp_path, tensors, message):
    directory = shutil.copytree(checkpoint, tmp_path / "model")
    update_tensors(directory / "model.safetensors", lambda saved: saved | tensors)
    with pytest.raises(UserError, match=message):
        open_checkpoint(directory).load()


def test_value_head_is_ignored(checkpoint, tmp_path):
    directory = shutil.copytree(checkpoint, tmp_path / "model")
    update_tensors(directory / "model.safetensors", lambda saved: saved | {"v_head.summary.weight": torch.ones(1, 64)})
    assert_trained_logits(directory, AutoModelForImageTextToText.from_pretrained(checkpoint))


@pytest.mark.filterwarnings("ignore:Unexpected keyword")
def test_unknown_setting_or_file_is_rejected(checkpoint, tmp_path):
    train_adapter(checkpoint, tmp_path)
    torch.save({"state_dict": {"weight": torch.ones(1)}}, tmp_path / "projector.pt")
    with pytest.raises(UserError, match=r"projector\.pt in .* is not a mapping from weight names to tensors"):
        open_checkpoint(tmp_path)
    update_json(tmp_path / "adapter_config.json", use_future_scaling=True)
    with pytest.raises(UserError, match="use_future_scaling = true, which peft"):
        open_checkpoint(tmp_path)


def save_legacy_image_processor(processor, directory, class_name):
    processor.image_processor.save_pretrained(directory)
    update_json(directory / "preprocessor_config.json", image_processor_type=class_name)


@pytest.mark.parametrize("layout", ["complete", "image processor only", "full model"])
def test_removed_image_processor_keeps_settings(checkpoint, tmp_path, layout):
    processor = AutoProcessor.from_pretrained(checkpoint, size=SMALL_SIZE)
    if layout == "full model":
        trained = AutoModelForImageTextToText.from_pretrained(checkpoint)
        trained.save_pretrained(tmp_path)
    else:
        trained = train_adapter(checkpoint, tmp_path)
    if layout != "image processor only":
        processor.chat_template = processor.chat_template.replace("helpful", "counting")
        processor.save_pretrained(tmp_path)
        (tmp_path / "processor_config.json").unlink()
    save_legacy_image_processor(processor, tmp_path, "Qwen2_5_VLImageProcessor")
    update_json(tmp_path / "preprocessor_config.json", processor_class="Qwen2_5_VLProcessor")
    handle = assert_trained_logits(tmp_path, trained, processor)
    assert dict(handle.processor.image_processor.size) == SMALL_SIZE
    assert handle.processor_digest != _compute_directory_digest(checkpoint)


def test_unknown_image_processor_is_rejected(checkpoint, tmp_path):
    train_adapter(checkpoint, tmp_path)
    save_legacy_image_processor(AutoProcessor.from_pretrained(checkpoint), tmp_path, "TilingImageProcessor")
    with pytest.raises(UserError, match="image_processor_type TilingImageProcessor"):
        open_checkpoint(tmp_path)


def test_tokenizer_chat_template_is_used(checkpoint, tmp_path):
    trained, processor = train_adapter(checkpoint, tmp_path), AutoProcessor.from_pretrained(checkpoint)
    processor.chat_template = processor.tokenizer.chat_template = processor.chat_template.replace("helpful", "counting")
    processor.tokenizer.save_pretrained(tmp_path)
    assert assert_trained_logits(tmp_path, trained, processor).processor_digest != _compute_directory_digest(checkpoint)


def generate_one_result(model, processor, token_id):
    """Return the engine's result for a model that always emits `token_id`."""
    engine = create_test_engine(model, processor, share="nothing")
    bias = 1e4 * torch.eye(model.lm_head.out_features)[token_id]
    with model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + bias):
        [result] = engine.run_jobs(create_jobs([(56, 56)], ["Count"]))
    return result


def test_turn_end_stops_checkpoint_reply(checkpoint, tmp_path):
    directory = shutil.copytree(checkpoint, tmp_path / "model")
    update_json(directory / "tokenizer_config.json", eos_token="<|endoftext|>")
    update_json(directory / "generation_config.json", eos_token_id=0)
    handle = open_checkpoint(directory)
    turn_end_id = handle.processor.tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert not generate_one_result(handle.load(), handle.processor, turn_end_id).cut_off
    assert handle.weights_digest != _compute_directory_digest(directory)


def test_turn_end_stops_loaded_model_reply():
    model, processor = create_tiny_model("qwen2_5_vl")
    turn_end_id, processor.tokenizer.eos_token = processor.tokenizer.eos_token_id, "<|endoftext|>"
    model.generation_config.eos_token_id = 0
    assert not generate_one_result(model, processor, turn_end_id).cut_off
    assert model.generation_config.eos_token_id == 0


def test_adapter_eos_stops_reply(checkpoint, tmp_path):
    train_adapter(checkpoint, tmp_path)
    GenerationConfig(eos_token_id=100).save_pretrained(tmp_path)
    handle = open_checkpoint(tmp_path)
    assert not generate_one_result(handle.load(), handle.processor, 100).cut_off


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize(
    ("arguments", "size"),
    [
        ({"max_pixels": 9000}, SMALL_SIZE),
        ({"min_pixels": 35000}, {"shortest_edge": 35000, "longest_edge": 40000}),
        ({"max_pixels": 9000, "size": {"shortest_edge": 3136, "longest_edge": 20000}}, SMALL_SIZE),
    ],
)
def test_pixel_limits_are_translated_to_size(arguments, size):
    (model, processor), image = create_tiny_model("qwen2_5_vl"), create_image((170, 150))
    inputs = PromptProcessor(processor, model.config, PromptSettings(processor_args=arguments)).build_batch(
        [image], ["Count"]
    )
    assert torch.equal(
        inputs["pixel_values"], build_reference_inputs(processor, image, "Count", size=size)["pixel_values"]
    )
    assert inputs["pixel_values"].shape != build_reference_inputs(processor, image, "Count")["pixel_values"].shape
