"""Loading a PEFT adapter, with the tokens, modules and settings that its training added or changed.

`open_adapter` reads and validates everything before the base model's weights load.
"""

import copy
import dataclasses
import json
import math
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedConfig

from eval.compat import create_weight_renamer, get_peft_pattern_value, get_peft_tensor_prefix, is_peft_target
from eval.models.checkpoints import ADAPTER_CONFIG, ADAPTER_WEIGHT_FILES, MODEL_CONFIG, Checkpoint
from eval.models.weight_checks import check_loading_report, create_empty_tensor_error
from vlm_count.errors import UserError, summarize_exception

PEFT_KEY_PREFIX = "base_model.model."
PROMPT_LEARNING_ERROR = "Prompt-learning adapters are not supported: they add tokens that the processor does not see."
# A raw state dict has the adapter's name in its keys, which `save_pretrained` removes.
ADAPTER_NAME_IN_KEY = re.compile(r"\.modules_to_save\.default(?=\.)|\.default(?=\.|$)")
TRAINER_ONLY_SETTINGS = {"lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"}  # written by ms-swift
# These describe a training run, or follow from the base model's weights and from the saved tensors.
IGNORED_CONFIG_KEYS = re.compile(
    r"_.*|.*dropout.*|(bos|eos|pad)_token_id|dtype|use_cache|vocab_size|tie_word_embeddings|quantization_config"
    r"|architectures|auto_map|model_type|transformers_version|output_attentions|output_hidden_states|return_dict"
)
MAX_COMPARED_LAYERS = 16
MERGED_SCALE_RANGE = (0.75, 1.25)  # around 1, with a margin for rounding and quantization noise


@dataclass(frozen=True)
class Adapter:
    """The content of an adapter's directory, ready to load."""

    checkpoint: Checkpoint
    peft_config: Any
    tensors: dict[str, torch.Tensor]
    overrides_model_config: bool
    digest_tags: list[str]  # each way in which loading it differs from transformers' `load_adapter` on its base


def open_adapter(checkpoint: Checkpoint, model_config: Any, trust_remote_code: bool) -> Adapter:
    """Read and validate the adapter in `checkpoint`, and update `model_config` with the settings saved beside it.

    `trust_remote_code` allows the checkpoint's config and model classes to run.
    """
    peft_config, tensors = read_peft_config(checkpoint), read_adapter_tensors(checkpoint)
    overrides_model_config = not checkpoint.has_full_weights and apply_saved_model_config(
        checkpoint, model_config, trust_remote_code
    )
    with torch.device("meta"):
        meta_model = AutoModelForImageTextToText.from_config(
            copy.deepcopy(model_config), trust_remote_code=trust_remote_code
        )
    tags = {
        "full-weights": checkpoint.has_full_weights,
        "extra-tensors": bool(checkpoint.extra_tensor_files),
        "model-config": overrides_model_config,
        "module-paths": translate_module_paths(peft_config, tensors, meta_model),
    }
    return Adapter(checkpoint, peft_config, tensors, overrides_model_config, [tag for tag in tags if tags[tag]])


def read_peft_config(adapter: Checkpoint) -> Any:
    """Return the `PeftConfig` of `adapter`.

    Raises:
        UserError: The adapter is of a prompt-learning type, or has a setting that PEFT would ignore.
    """
    import peft  # slow to import, and only adapters need it

    config = peft.PeftConfig.from_pretrained(str(adapter.directory))
    if config.is_prompt_learning:
        raise UserError(PROMPT_LEARNING_ERROR)
    known_names = {field.name for field in dataclasses.fields(config)} | TRAINER_ONLY_SETTINGS
    for name, value in json.loads(_get_path(adapter, ADAPTER_CONFIG).read_bytes()).items():
        if value and name not in known_names:
            raise UserError(
                f"The {ADAPTER_CONFIG} of {adapter.location} sets {name} = {json.dumps(value)}, which peft "
                f"{peft.__version__} would ignore. Upgrade peft, or merge the adapter with the code that trained it."
            )
    return config


def read_adapter_tensors(adapter: Checkpoint) -> dict[str, torch.Tensor]:
    """Return the tensors in the weights file and extra tensor files of `adapter`, keyed without PEFT's prefix.

    Raises:
        UserError: A file is missing or unreadable, a tensor is empty, or two files disagree on a tensor.
    """
    weight_files = [path for name in ADAPTER_WEIGHT_FILES if (path := _get_path(adapter, name)).is_file()]
    if not weight_files:
        raise UserError(f"The adapter {adapter.location} has no {ADAPTER_WEIGHT_FILES[0]}. Download or save it again.")
    tensors: dict[str, torch.Tensor] = {}
    for path in [weight_files[0], *adapter.extra_tensor_files]:
        origin = f"{path.name} in {adapter.location}"
        for saved_key, tensor in _read_tensor_file(path, origin).items():
            key = ADAPTER_NAME_IN_KEY.sub("", saved_key.removeprefix(PEFT_KEY_PREFIX))
            if key.endswith(".lora_magnitude_vector"):  # PEFT saves DoRA's parameter under its module's name
                key += ".weight"
            if tensor.numel() == 0:
                raise create_empty_tensor_error(origin, key)
            previous = tensors.setdefault(key, tensor)
            if previous is not tensor and not is_same_weight(previous, tensor):
                raise UserError(
                    f"{origin} has a value for {key} that differs from the one in another file of that directory. "
                    "Remove the file that is out of date."
                )
    if not tensors:
        raise UserError(
            f"{weight_files[0].name} in {adapter.location} contains no tensors. This happens when an adapter is saved "
            "under DeepSpeed ZeRO-3 or FSDP without gathering its parameters. Save it again."
        )
    return tensors


def is_same_weight(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether `first` equals `second`, directly or after both are rounded to a half-precision dtype."""
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    return any(torch.equal(first.to("cpu", dtype), second.to("cpu", dtype)) for dtype in dtypes)


def apply_saved_model_config(adapter: Checkpoint, base_config: Any, trust_remote_code: bool) -> bool:
    """Copy into `base_config` each setting that differs in the config.json saved with `adapter`.

    `trust_remote_code` allows the checkpoint's config class to run.

    Returns:
        Whether any setting differed.
    """
    if not _get_path(adapter, MODEL_CONFIG).is_file():
        return False
    saved_config = AutoConfig.from_pretrained(adapter.directory, trust_remote_code=trust_remote_code)
    if saved_config.model_type != base_config.model_type:
        raise UserError(
            f"The {MODEL_CONFIG} of the adapter {adapter.location} has model_type {saved_config.model_type!r}, but its "
            f"base model has {base_config.model_type!r}. Correct base_model_name_or_path in {ADAPTER_CONFIG}."
        )
    return _copy_settings(saved_config, base_config)


def _copy_settings(source: Any, target: Any) -> bool:
    has_changed = False
    for name, value in list(vars(target).items()):
        if IGNORED_CONFIG_KEYS.fullmatch(name) or name not in vars(source):
            continue
        saved_value = getattr(source, name)
        if isinstance(value, PreTrainedConfig):
            has_changed |= _copy_settings(saved_value, value)
        elif json.dumps(saved_value, sort_keys=True, default=str) != json.dumps(value, sort_keys=True, default=str):
            setattr(target, name, saved_value)
            has_changed = True
    return has_changed


def _get_path(adapter: Checkpoint, file_name: str) -> Path:
    return Path(adapter.directory or adapter.location, file_name)


def _read_tensor_file(path: Path, origin: str) -> dict[str, torch.Tensor]:
    advice = (
        "" if path.name in ADAPTER_WEIGHT_FILES else " If it is not part of the model, move it to another directory."
    )
    try:
        content = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # a corrupt file raises any exception type
        raise UserError(f"{origin} cannot be read as tensors: {summarize_exception(error)}{advice}") from error
    if not isinstance(content, dict) or not all(map(torch.is_tensor, content.values())):
        raise UserError(f"{origin} is not a mapping from weight names to tensors.{advice}")
    return content


def translate_module_paths(config: Any, tensor_keys: Iterable[str], model: Any) -> bool:
    """Update `config` in place, so that each of its settings applies to the same modules as in training.

    transformers renames an adapter's tensors from an earlier layout, as from `model.layers.0` to
    `model.language_model.layers.0`, but not the paths in its config. These would select other modules, or none.

    Args:
        config: The adapter's `PeftConfig`.
        tensor_keys: The keys of the adapter's tensors, which name the modules that had adapter layers.
        model: The base model, which may be on the meta device.

    Returns:
        Whether any setting changed.
    """
    rename_weight = create_weight_renamer(model)

    def rename_module(path: str) -> str:
        return rename_weight(f"{path}.weight").removesuffix(".weight")

    marker = f".{get_peft_tensor_prefix(config)}"
    saved_paths = sorted({key.rpartition(marker)[0] for key in tensor_keys if marker in key})
    new_paths = {path: rename_module(path) for path in saved_paths}
    module_paths = {path for path, _ in model.named_modules(remove_duplicate=False)}
    changes = _translate_module_lists(config, module_paths, rename_module)
    # PEFT itself converts the paths of experts that are now fused, and so are no longer modules.
    if any(old != new for old, new in new_paths.items()) and module_paths.issuperset(new_paths.values()):
        changes |= _translate_targets(config, set(new_paths.values()), module_paths)
        changes |= _translate_patterns(config, new_paths)
    for name, value in changes.items():
        setattr(config, name, value)
    return bool(changes)


def _translate_targets(config: Any, trained_paths: set[str], module_paths: Collection[str]) -> dict[str, Any]:
    targets = config.target_modules
    has_only_leaf_names = not isinstance(targets, str) and not any("." in name for name in targets)
    if has_only_leaf_names and not getattr(config, "exclude_modules", None):
        return {}
    if {path for path in module_paths if is_peft_target(config, path)} == trained_paths:
        return {}
    return {"target_modules": trained_paths, "exclude_modules": None, "layers_to_transform": None}


def _translate_patterns(config: Any, new_paths: dict[str, str]) -> dict[str, Any]:
    changes = {}
    for name in ("rank_pattern", "alpha_pattern"):
        patterns = getattr(config, name, None) or {}
        trained_values = {new: get_peft_pattern_value(patterns, old) for old, new in new_paths.items()}
        if any(get_peft_pattern_value(patterns, path) != value for path, value in trained_values.items()):
            changes[name] = {re.escape(path): value for path, value in trained_values.items() if value is not None}
    return changes


def _translate_module_lists(
    config: Any, module_paths: Collection[str], rename_module: Callable[[str], str]
) -> dict[str, Any]:
    def translate_suffix(suffix: str) -> str:
        has_match = any(f".{path}".endswith(f".{suffix}") for path in module_paths)
        return suffix if has_match or rename_module(suffix) not in module_paths else rename_module(suffix)

    translated: dict[str, Any] = {}
    if suffixes := getattr(config, "modules_to_save", None):
        translated["modules_to_save"] = [translate_suffix(suffix) for suffix in suffixes]
    if isinstance(indices := getattr(config, "trainable_token_indices", None), dict):
        translated["trainable_token_indices"] = {translate_suffix(suffix): ids for suffix, ids in indices.items()}
    return {name: value for name, value in translated.items() if value != getattr(config, name)}


def load_adapter(model: Any, adapter: Adapter) -> None:
    """Inject `adapter` into `model`, and load all of its tensors.

    Raises:
        UserError: A tensor is missing, has the wrong shape, or matches no parameter.
    """
    base_size = model.get_input_embeddings().num_embeddings
    size = _infer_vocabulary_size(model, adapter, base_size)
    if size != base_size:
        model.resize_token_embeddings(size, mean_resizing=False)
        for layer in _get_embedding_layers(model):  # NaN, not random, so that rows the adapter omits are detected
            layer.weight.data[base_size:] = torch.nan
    embedding, head = _get_embedding_layers(model)
    tied_weight = embedding.weight if embedding.weight is head.weight else None
    report = model.load_adapter(
        peft_config=copy.deepcopy(adapter.peft_config),
        adapter_state_dict={PEFT_KEY_PREFIX + key: tensor for key, tensor in adapter.tensors.items()},
        ignore_mismatched_sizes=True,  # transformers' error names no weight
    )
    check_loading_report(adapter.checkpoint, report.to_dict())
    # Trainers save a tied weight under one name, and loading replaces the parameter of only that module.
    if head.weight is tied_weight:
        head.weight = embedding.weight
    elif embedding.weight is tied_weight:
        embedding.weight = head.weight
    if size > base_size and not _has_token_weights(model, range(base_size, size)):
        raise UserError(
            f"{adapter.checkpoint.location} adds {size - base_size} tokens to its base model, but does not hold both "
            "their embeddings and their output weights. Save it with save_embedding_layers=True, or merge it into the "
            "base."
        )


def _get_embedding_layers(model: Any) -> list[Any]:
    return [model.get_input_embeddings(), model.get_output_embeddings()]


def _infer_vocabulary_size(model: Any, adapter: Adapter, base_size: int) -> int:
    """Return the vocabulary size in training, which is below `base_size` if padding rows were removed."""
    embedding_layers = _get_embedding_layers(model)
    names = "|".join(name.rpartition(".")[2] for name, module in model.named_modules() if module in embedding_layers)
    for key, weight in adapter.tensors.items():
        if re.search(rf"(^|\.)({names})\.(.*base_layer\.)?weight$", key):
            return len(weight)
    trained_indices = getattr(adapter.peft_config, "trainable_token_indices", None) or []
    if isinstance(trained_indices, dict):
        trained_indices = [index for indices in trained_indices.values() for index in indices]
    return max([base_size, *(index + 1 for index in trained_indices)])


@torch.no_grad()
def _has_token_weights(model: Any, ids: Iterable[int]) -> bool:
    embed, head = _get_embedding_layers(model)
    embedded = embed(torch.tensor([list(ids)], device=model.device))
    return bool(embedded.isfinite().all() and head(embedded.new_zeros(1, 1, embedded.shape[-1])).isfinite().all())


@torch.no_grad()
def is_adapter_merged(model: Any, base_model: Any, adapter: Adapter) -> bool:
    """Return True if `model` is `base_model` with `adapter` merged in, and False if it has the base's weights.

    Both layouts exist: `merge_and_unload` output saved into the training directory, and base weights that ship with an
    adapter. No file records which one applies, so the weights are compared with those of the base model.

    Args:
        model: The model with the full weights from the adapter's directory.
        base_model: The adapter's base model. This function modifies it.
        adapter: The adapter.

    Raises:
        UserError: Neither is the case.
    """
    load_adapter(base_model, adapter)
    weights = {name: weight for name, weight in model.state_dict().items() if not weight.is_meta}
    layers = {
        f"{path}.weight": module
        for path, module in base_model.named_modules()
        if hasattr(module, "merge") and f"{path}.weight" in weights
    }
    names = [name for name, layer in layers.items() if layer.get_base_layer().weight.shape == weights[name].shape]
    equals_base, projection, update_norm = bool(names), 0.0, 0.0
    for name in names[:: math.ceil(len(names) / MAX_COMPARED_LAYERS) or 1]:
        layer, saved_weight = layers[name].float(), weights[name].to("cpu", torch.float32)
        base_weight = layer.get_base_layer().weight.clone()
        layer.merge()
        update = layer.get_base_layer().weight - base_weight
        equals_base &= is_same_weight(saved_weight, base_weight)
        projection += float(((saved_weight - base_weight) * update).sum())
        update_norm += float(update.square().sum())
    # The least-squares estimate of how many times the saved weights contain the adapter's update.
    scale = projection / update_norm if update_norm else 0.0
    if MERGED_SCALE_RANGE[0] <= scale <= MERGED_SCALE_RANGE[1]:
        _check_saved_modules(model, weights, adapter)
        return True
    if equals_base:
        return False
    raise UserError(
        f"{adapter.checkpoint.location} contains both full weights and an adapter, and the weights are neither those "
        f"of the base model nor those with the adapter merged in. To evaluate the full weights, remove "
        f"{ADAPTER_CONFIG}. To evaluate the adapter, move it to a separate directory."
    )


def _check_saved_modules(model: Any, weights: dict[str, torch.Tensor], adapter: Adapter) -> None:
    """Raise `UserError` if the merge omitted a module that was trained in full."""
    rename_weight = create_weight_renamer(model)
    for key, tensor in adapter.tensors.items():
        weight = weights.get(rename_weight(key))
        if weight is not None and not is_same_weight(weight, tensor):
            raise UserError(
                f"The merged weights in {adapter.checkpoint.location} differ from the trained value of {key} that is "
                "saved beside them. Merge again with that tensor loaded, or move the adapter's files to a separate "
                "directory."
            )
