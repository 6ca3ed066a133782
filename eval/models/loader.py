"""Loading a model's config, processor and weights. All possible checks run before the weights load."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoImageProcessor,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    GenerationConfig,
    ImageProcessingMixin,
    PreTrainedConfig,
    ProcessorMixin,
)

from eval.config import ModelSettings
from eval.distributed import get_process_group
from eval.metadata import LOADED
from eval.models.adapters import PROMPT_LEARNING_ERROR, Adapter, is_adapter_merged, load_adapter, open_adapter
from eval.models.checkpoints import PROCESSOR_CONFIGS, Checkpoint, find_checkpoint
from eval.models.converters import ORIGINAL_FORMATS, SERVER_HINT, ConfigDict, OriginalFormat, check_settings
from eval.models.devices import build_device_arguments, check_cuda_kernels, select_device, warn_if_offloaded
from eval.models.processor import find_turn_end_id, get_eos_ids
from eval.models.weight_checks import check_loading_report
from vlm_count.errors import UserError, summarize_exception
from vlm_count.names import get_public_name

REMOTE_CODE_ADVICE = f"Most remote code was written for transformers 4. {SERVER_HINT}"
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
TOKENIZER_PROBE = "Count the 12 circles."


@dataclass(frozen=True)
class ModelHandle:
    """A model whose weights may not be loaded yet."""

    name: str
    commit: str | None
    weights_digest: str
    processor_name: str
    processor_digest: str
    device: str  # the device type, such as "cuda"
    dtype: str
    config: Any
    processor: Any
    load: Callable[[], Any]


@dataclass(frozen=True)
class LoadedProcessor:
    """A processor, with the name and the content digest that a run records for it."""

    processor: Any
    name: str
    digest: str


def open_model(settings: ModelSettings) -> ModelHandle:
    """Resolve and validate the model in `settings`. Its weights load only when the handle's `load` is called."""
    checkpoint = find_checkpoint(settings.model, settings.revision)
    device = select_device(settings.device)
    processor_source = (
        find_checkpoint(settings.processor, configs=PROCESSOR_CONFIGS) if settings.processor else checkpoint
    )
    saved_config = _read_saved_config(checkpoint.full_model)
    original = ORIGINAL_FORMATS.get(saved_config.get("model_type", ""))
    trust_remote_code = settings.trust_remote_code and not original
    if original:
        config, processor = _open_original(original, checkpoint, saved_config, processor_source)
        loaded_processor = LoadedProcessor(processor, processor_source.name, processor_source.content)
    else:
        config = _load_config(checkpoint.full_model, saved_config, trust_remote_code)
        loaded_processor = load_processor(processor_source, config, trust_remote_code)
    with translate_load_errors(checkpoint, remote_code=False):
        adapter = open_adapter(checkpoint, config, trust_remote_code) if checkpoint.base else None
        added_end_ids = _find_added_end_ids(checkpoint, config, loaded_processor.processor)
    dtype = _select_default_dtype(config, device) if settings.dtype == "auto" else settings.dtype

    def load_model() -> Any:
        model = _load_model(checkpoint, adapter, config, dtype, device, trust_remote_code, original)
        if added_end_ids:
            model.generation_config.eos_token_id = sorted(get_eos_ids(model.generation_config) | added_end_ids)
        return model

    # The same files give other replies when transformers alone loads them, so these tags are part of the run id.
    tags = [*(adapter.digest_tags if adapter else []), *(f"eos-{token_id}" for token_id in sorted(added_end_ids))]
    return ModelHandle(
        name=checkpoint.name,
        commit=checkpoint.commit,
        weights_digest="+".join([checkpoint.identity, *tags]),
        processor_name=loaded_processor.name,
        processor_digest=loaded_processor.digest,
        device=device.type,
        dtype=dtype,
        config=config,
        processor=loaded_processor.processor,
        load=load_model,
    )


def wrap_loaded_model(model: Any, processor: Any) -> ModelHandle:
    """Return a handle for a `model` and `processor` that are already in memory.

    Hooks and patched code cannot be hashed, so `weights_digest` is unique to each call.
    """
    model = unwrap_peft_model(model)
    return ModelHandle(
        name=get_public_name(model.name_or_path) or type(model).__name__,
        commit=None,
        weights_digest=f"{LOADED}-{get_process_group().broadcast_from_rank_zero(lambda: uuid.uuid4().hex)}",
        processor_name=get_public_name(processor.tokenizer.name_or_path) or type(processor).__name__,
        processor_digest=LOADED,
        device=model.device.type,
        dtype=str(model.dtype).removeprefix("torch."),
        config=model.config,
        processor=processor,
        load=lambda: model,
    )


def unwrap_peft_model(model: Any) -> Any:
    """Return the transformers model inside the PEFT wrapper `model`, with its adapter layers, or `model` itself."""
    if not hasattr(model, "active_peft_config"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise UserError(PROMPT_LEARNING_ERROR)
    return model.get_base_model()


@contextmanager
def translate_load_errors(checkpoint: Checkpoint, remote_code: bool) -> Iterator[None]:
    """Convert any exception from loading `checkpoint` to a `UserError`, with advice on `remote_code` if that ran."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # remote code and damaged files raise any exception type
        advice = f"\n{REMOTE_CODE_ADVICE}" if remote_code else ""
        message = f"{checkpoint.location} failed to load: {type(error).__name__}: {summarize_exception(error)}{advice}"
        raise UserError(message) from error


def _select_default_dtype(config: Any, device: torch.device) -> str:
    saved_dtype = config.dtype or config.get_text_config().dtype
    return "float32" if device.type == "cpu" or not saved_dtype else str(saved_dtype).removeprefix("torch.")


def _read_saved_config(checkpoint: Checkpoint) -> ConfigDict:
    with translate_load_errors(checkpoint, remote_code=False):
        return PreTrainedConfig.get_config_dict(checkpoint.location, revision=checkpoint.commit)[0]


def _open_original(
    original: OriginalFormat, checkpoint: Checkpoint, saved_config: ConfigDict, processor_source: Checkpoint
) -> tuple[Any, Any]:
    """Return the native config and processor for a `checkpoint` in the format `original`."""
    if checkpoint.base:
        raise UserError(
            f"The adapter {checkpoint.location} names its layers as the code of {checkpoint.base.location} does, and "
            "that code is not run here. Merge the adapter into its base, and save the result in a directory "
            "without the adapter's files."
        )
    with translate_load_errors(checkpoint, remote_code=False):
        check_settings(checkpoint, saved_config, original.requires)
        config = original.config(saved_config)
    try:
        processor = original.processor(processor_source, saved_config)
    except UserError:
        raise
    except Exception as error:
        raise create_processor_error(processor_source, summarize_exception(error)) from error
    config.image_token_id = processor.image_token_id  # it differs between the checkpoints of one format
    return config, processor


def _load_config(checkpoint: Checkpoint, saved_config: ConfigDict, trust_remote_code: bool) -> Any:
    remote_classes = saved_config.get("auto_map", {})
    has_remote_model = "AutoModelForImageTextToText" in remote_classes
    if remote_classes and saved_config.get("model_type") not in CONFIG_MAPPING:
        if not has_remote_model:
            raise UserError(
                f"{checkpoint.location} needs remote code, which has no image-text-to-text model of the kind that "
                f"transformers can run. If it takes images: {SERVER_HINT}"
            )
        if not trust_remote_code:
            raise UserError(f"{checkpoint.location} runs remote code: pass --trust-remote-code.")
    with translate_load_errors(checkpoint, remote_code=trust_remote_code and bool(remote_classes)):
        config = AutoConfig.from_pretrained(
            checkpoint.location, revision=checkpoint.commit, trust_remote_code=trust_remote_code
        )
    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not has_remote_model:
        advice = f"If it takes images: {SERVER_HINT}" if remote_classes else "Text-only models cannot be evaluated."
        raise UserError(f"{checkpoint.location} ({config.model_type}) is not an image-text-to-text model. {advice}")
    return config


def load_processor(source: Checkpoint, model_config: Any, trust_remote_code: bool) -> LoadedProcessor:
    """Load the processor saved in `source`, for the model of `model_config`.

    The base model supplies only those parts that an adapter did not save. `trust_remote_code` allows the checkpoint's
    processor classes to run.

    Raises:
        UserError: A saved part cannot be loaded, or a required part is missing.
    """
    try:
        try:
            processor = _load_complete_processor(source, trust_remote_code)
        except Exception:  # a missing part or an unknown class raises any exception type
            return _assemble_processor(source, model_config, trust_remote_code)
    except Exception as error:
        raise create_processor_error(source, summarize_exception(error)) from error
    return LoadedProcessor(processor, source.name, source.content)


def create_processor_error(source: Checkpoint, cause: str) -> UserError:
    """Return the error for a checkpoint `source` from which no processor loads because of `cause`."""
    return UserError(
        f"No processor loads from {source.location}. Name one with --processor, such as the base model's. "
        f"The cause: {cause}"
    )


def _load_complete_processor(source: Checkpoint, trust_remote_code: bool, **parts: Any) -> Any:
    processor = AutoProcessor.from_pretrained(
        source.location, revision=source.commit, trust_remote_code=trust_remote_code, **parts
    )
    if not (hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")):
        raise UserError("it has no image processor")
    return processor


def _assemble_processor(source: Checkpoint, model_config: Any, trust_remote_code: bool) -> LoadedProcessor:
    """Load the parts of a processor separately, for a `source` that is incomplete or names a removed class."""
    if source.base is None:
        image_processor = _load_image_processor(source, model_config, trust_remote_code)
        processor = _load_complete_processor(source, trust_remote_code, image_processor=image_processor)
        return LoadedProcessor(processor, source.name, source.content)
    base = load_processor(source.base, model_config, trust_remote_code)
    parts = _load_changed_parts(source, base.processor, model_config, trust_remote_code)
    if not parts:
        return base
    attributes = {name: getattr(base.processor, name) for name in base.processor.get_attributes()}
    processor = _load_complete_processor(source.base, trust_remote_code, **attributes | parts)
    if parts.keys() == {"tokenizer"}:
        return LoadedProcessor(processor, base.name, source.identity)
    return LoadedProcessor(processor, source.name, f"{source.identity}+processor-parts")


def _load_changed_parts(
    adapter: Checkpoint, base_processor: Any, model_config: Any, trust_remote_code: bool
) -> dict[str, Any]:
    """Return, as processor arguments, whatever the adapter saved that differs from `base_processor`."""
    directory = Path(adapter.directory or adapter.location)
    saved = ProcessorMixin.get_processor_dict(adapter.location, revision=adapter.commit)[0]
    if saved.get("processor_class", type(base_processor).__name__) != type(base_processor).__name__:
        raise UserError(f"its processor_class {saved['processor_class']} cannot be loaded from its files")
    base_settings = base_processor.to_dict()
    handled_separately = {*base_processor.get_attributes(), "chat_template", "processor_class", "auto_map"}
    parts = {
        name: value
        for name, value in saved.items()
        if name in base_settings and name not in handled_separately and value != base_settings[name]
    }
    if "image_processor" in saved or (directory / "preprocessor_config.json").is_file():
        image_processor = _load_image_processor(adapter, model_config, trust_remote_code)
        if image_processor.to_json_string() != base_processor.image_processor.to_json_string():
            parts["image_processor"] = image_processor
    template = saved.get("chat_template")
    if any((directory / name).is_file() for name in TOKENIZER_FILES):
        tokenizer = AutoTokenizer.from_pretrained(
            adapter.location, revision=adapter.commit, trust_remote_code=trust_remote_code
        )
        template = template or tokenizer.chat_template
        if _describe_tokenizer(tokenizer) != _describe_tokenizer(base_processor.tokenizer):
            parts["tokenizer"] = tokenizer
    # A tokenizer saves its own template, which in some base models is a text-only variant of the processor's.
    if template and template not in (base_processor.chat_template, base_processor.tokenizer.chat_template):
        parts["chat_template"] = template
    return parts


def _describe_tokenizer(tokenizer: Any) -> tuple[Any, ...]:
    return tokenizer.get_vocab(), tokenizer.bos_token, tokenizer.eos_token, tokenizer.encode(TOKENIZER_PROBE)


def _load_image_processor(source: Checkpoint, model_config: Any, trust_remote_code: bool) -> Any:
    """Load the saved settings. A removed class named after the model is replaced by the model's current one."""
    settings = ImageProcessingMixin.get_image_processor_dict(source.location, revision=source.commit)[0]
    default_class_name = type(model_config).__name__.removesuffix("Config") + "ImageProcessor"
    class_name = settings.get("image_processor_type") or default_class_name
    is_default_class = class_name.removesuffix("Fast") == default_class_name
    try:
        return AutoImageProcessor.from_pretrained(
            source.location,
            revision=source.commit,
            trust_remote_code=trust_remote_code,
            config=model_config if is_default_class else None,
        )
    except ValueError as error:
        raise UserError(
            f"its image_processor_type {class_name} cannot be loaded: {summarize_exception(error)}"
        ) from error


def read_saved_eos_ids(checkpoint: Checkpoint) -> set[int] | None:
    """Return the eos ids in the generation_config.json of `checkpoint`, or None if it has no such file."""
    with suppress(OSError):
        return get_eos_ids(GenerationConfig.from_pretrained(checkpoint.location, revision=checkpoint.commit))
    return None


def _find_added_end_ids(checkpoint: Checkpoint, config: Any, processor: Any) -> set[int]:
    """Return the ids that end a reply, but that neither the tokenizer nor the full model declares as eos."""
    end_ids = (read_saved_eos_ids(checkpoint) or set()) if checkpoint.base else set()
    if (turn_end_id := find_turn_end_id(processor)) is not None:
        end_ids.add(turn_end_id)
    if not (end_ids := end_ids - get_eos_ids(processor.tokenizer)):
        return set()
    declared_ids = read_saved_eos_ids(checkpoint.full_model)
    return end_ids - (get_eos_ids(GenerationConfig.from_model_config(config)) if declared_ids is None else declared_ids)


def _load_model(
    checkpoint: Checkpoint,
    adapter: Adapter | None,
    config: Any,
    dtype: str,
    device: torch.device,
    trust_remote_code: bool,
    original: OriginalFormat | None,
) -> Any:
    check_cuda_kernels(device)
    has_custom_config = original is not None or (adapter is not None and adapter.overrides_model_config)
    with (
        translate_load_errors(checkpoint, remote_code=trust_remote_code and hasattr(config, "auto_map")),
        original.register_weight_conversions(config.model_type) if original else nullcontext(),
    ):
        model = _load_full_weights(
            checkpoint.full_model,
            is_original=original is not None,
            config=config if has_custom_config else None,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            **build_device_arguments(device, config, dtype, trust_remote_code),
        )
        if adapter and not _is_adapter_included(model, adapter, trust_remote_code):
            load_adapter(model, adapter)
    warn_if_offloaded(model)
    return model


def _is_adapter_included(model: Any, adapter: Adapter, trust_remote_code: bool) -> bool:
    base = adapter.checkpoint.base
    if base is None or not adapter.checkpoint.has_full_weights:
        return False
    return is_adapter_merged(
        model, _load_full_weights(base, dtype="auto", trust_remote_code=trust_remote_code), adapter
    )


def _load_full_weights(checkpoint: Checkpoint, is_original: bool = False, **options: Any) -> Any:
    if checkpoint.base:
        # `from_pretrained` applies any adapter that it finds, and can only be stopped by searching an absent subfolder.
        options["adapter_kwargs"] = {"subfolder": "no-adapter"}
    model, report = AutoModelForImageTextToText.from_pretrained(
        checkpoint.location,
        revision=checkpoint.commit,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # transformers' error names no weight
        **options,
    )
    check_loading_report(checkpoint, report, is_original)
    return model
