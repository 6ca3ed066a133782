"""Parsing intervention specs, `NAME[:key=value,...][+NAME...]`, and validating them against a model's config."""

import inspect
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from PIL import Image

from eval.hooks.attention import check_attention_replaceable
from eval.hooks.points import ATTENTION_HOOK_POINTS, NON_LAYER_HOOK_POINTS, PER_KEY_HOOK_POINTS, HookPoint
from eval.hooks.tokens import QUERIES
from eval.interventions import gains
from eval.interventions.intervention import Intervention, check_control
from eval.interventions.methods import METHODS, Parameter
from eval.interventions.operations import CONTROLS, OPERATIONS, PARAMETER_RANGES, Operation, get_operation_metadata
from eval.interventions.step import (
    DEFAULT_VALIDATION_SHAPE,
    NAMED_LAYERS,
    IndexSelection,
    OperationStep,
    Ramp,
    Step,
    ValidationShape,
    resolve_indices,
)
from eval.metadata import PLACEMENT_KEYS
from eval.models.architectures import DecoderSpec, get_family
from eval.models.processor import PromptProcessor
from eval.plugins import compute_callable_digest, get_function_name, load_function
from vlm_count.errors import UserError, create_unknown_name_error

PRESETS = {
    "paper": [
        f"{name}:layers={layers}"
        for name in ("amplify", "suppress", "focus", "balance", "mask")
        for layers in ("all", "early", "middle", "late")
    ],
    "published": list(METHODS),
}
MAX_INDEX = 4095  # of a layer or a head
GRID_IMAGE_SIZE = (512, 512)
# Values of `Intervention.revision`. Each comment describes the stored runs that lack the value.
ALL_LAYERS_REVISION = "attention-layers@2"  # skipped the attention layers that reuse keys or have an indexer
IMAGE_SUFFIX_REVISION = "text-queries@2"  # counted the image suffix among the text queries
FIRST_MENTION_REVISION = "at-answer@2"  # read AdaptVis's confidence at the parsed count, not at its first mention

Spec = str | Operation | Intervention


def reweighting(spec: Spec, **options: Any) -> Intervention:
    """Create an intervention from a spec or from an operation.

    Args:
        spec: Text of the form `NAME[:key=value,...][+NAME...]`, or an operation. An `Intervention` is returned as is.
        **options: Keys as in the text, which they override: `layers`, `heads`, `queries`, `control`, and the
            operation's numeric parameters. A list, tuple or range gives indices.

    Raises:
        UserError: A name or key is unknown, or a value is out of range.
    """
    if isinstance(spec, Intervention):
        return spec
    overrides = {
        key: ",".join(map(str, value)) if isinstance(value, list | tuple | range) else str(value)
        for key, value in options.items()
    }
    if isinstance(spec, partial) and spec.func in OPERATIONS.values() and not spec.args:
        return reweighting(spec.func, **spec.keywords | options)
    if callable(spec):
        name = get_function_name(spec)
        if spec in OPERATIONS.values():
            return Intervention((_build_operation_step(name, spec, "", overrides),))
        name = f"own_{name}" if name in OPERATIONS else name
        return Intervention((_build_operation_step(name, spec, compute_callable_digest(spec), overrides),))
    if re.match(rf"\s*{gains.TUNED_STEP_NAME}\s*(:|$)", str(spec), re.IGNORECASE):
        return Intervention((_parse_tuned_step(str(spec).partition(":")[2], overrides),))
    return Intervention(tuple(_parse_step(text, overrides) for text in re.split(r"\+(?!\d)", str(spec))))


def build_sweep(
    specs: Iterable[Spec], with_controls: bool, shape: ValidationShape = DEFAULT_VALIDATION_SHAPE
) -> list[Intervention]:
    """Return the distinct interventions of `specs`, with presets expanded, after a dry run on `shape`.

    Their controls follow them if `with_controls` is true.
    """
    spec_groups = [PRESETS.get(spec.strip().lower(), [spec]) if isinstance(spec, str) else [spec] for spec in specs]
    sweep = [reweighting(spec).validate_on(shape) for group in spec_groups for spec in group]
    if with_controls:
        sweep += [control for intervention in sweep for control in intervention.build_controls()]
    return list({(str(intervention), *intervention.digests): intervention for intervention in sweep}.values())


def build_validated_sweep(
    specs: list[Spec], with_controls: bool, prompt_processor: PromptProcessor
) -> list[Intervention]:
    """Return `build_sweep` of `specs` and `with_controls`, validated for the model of `prompt_processor`.

    Each intervention has its `revision` set. No weights are needed.
    """
    if not specs:
        return []
    config = prompt_processor.config
    if any(not isinstance(spec, Intervention) or spec.needs_image_keys for spec in specs):
        check_has_image_keys(config)
    image_info = prompt_processor.process_image(Image.new("RGB", GRID_IMAGE_SIZE, "white"), ["?"]).image_info
    shape = ValidationShape(len(DecoderSpec.from_config(config).layer_types), image_info.token_count)
    sweep = build_sweep(specs, with_controls, shape)
    for intervention in sweep:
        check_compatibility(intervention, config)
        if intervention.provenance:
            intervention.provenance.check_processor(prompt_processor)
        if intervention.tuned and with_controls and not intervention.control:
            intervention.tuned.check_control_files()
    return [replace(intervention, revision=_get_revision(intervention, config)) for intervention in sweep]


def _parse_step(text: str, overrides: dict[str, str]) -> Step:
    if file_match := re.fullmatch(r"\s*(.+?\.py)(?::\s*(\w*)\s*(?:[:,](.*))?)?", text, re.DOTALL):
        if not file_match[2]:
            raise UserError(f"Name the function too, as in {file_match[1]}:my_operation.")
        operation, code_digest = load_function(file_match[1], file_match[2])
        return _build_operation_step(
            f"{Path(file_match[1]).name}:{file_match[2]}",
            operation,
            code_digest,
            _parse_options(file_match[3] or "") | overrides,
        )
    name, _, option_text = (part.strip().lower() for part in text.partition(":"))
    if name == gains.TUNED_STEP_NAME:
        raise UserError(
            "Tuned gains act on every head, so they cannot be joined to another reweighting. Give each a "
            "separate --reweight."
        )
    if name in METHODS:
        return _build_method_step(name, _parse_options(option_text) | overrides)
    if name not in OPERATIONS:
        raise create_unknown_name_error(
            "reweighting", name, [*OPERATIONS, *METHODS, *PRESETS, "tuned:file=FILE", "FILE.py:FUNCTION"]
        )
    return _build_operation_step(name, OPERATIONS[name], "", _parse_options(option_text) | overrides)


def _parse_options(option_text: str) -> dict[str, str]:
    options: dict[str, str] = {}
    for item in filter(str.strip, re.split(r",(?!\s*\d)", option_text)):  # a comma before a digit continues a list
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise UserError(f"A reweighting's options must have the form key=value, got {item.strip()!r}.")
        if key in options:
            raise UserError(f"A reweighting gives {key} twice.")
        options[key] = value.lower()
    return options


def _build_operation_step(name: str, operation: Operation, code_digest: str, options: dict[str, str]) -> Step:
    positional_count = 3 if get_operation_metadata(operation).site else 2  # the layer, the tokens, and any values
    numeric_defaults = {
        parameter.name: parameter.default
        for parameter in list(inspect.signature(operation).parameters.values())[positional_count:]
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        and (type(parameter.default) in (int, float) or parameter.default is parameter.empty)
    }
    _check_keys(name, options, [*numeric_defaults, *PLACEMENT_KEYS])
    for key, default in numeric_defaults.items():
        if default is inspect.Parameter.empty and key not in options:
            raise UserError(f"{name} has no default for {key}. Give one, as in {name}:{key}=2.")
    texts = {key: options.get(key, str(default)) for key, default in numeric_defaults.items()}
    ranges = dict.fromkeys(texts, (math.isfinite, "finite")) if code_digest else PARAMETER_RANGES
    step = OperationStep(
        name=name,
        operation=operation,
        code_digest=code_digest,
        parameters=tuple((key, _parse_ramp(key, text, *ranges[key])) for key, text in texts.items()),
        layers=parse_layers(options.get("layers", "all")),
        heads=parse_index_selection("heads", options.get("heads", "all"), ["all"]),
        queries=_parse_choice("queries", options.get("queries", "all"), QUERIES),
        control=_parse_choice("control", options["control"], CONTROLS) if "control" in options else None,
    )
    if not code_digest:
        check_control(step)
    return step


def _build_method_step(name: str, options: dict[str, str]) -> Step:
    method = METHODS[name]
    _check_keys(name, options, [*method.PARAMETERS, *(["control"] if method.outside_decoder else PLACEMENT_KEYS)])
    step = method(
        name=name,
        parameters=tuple(
            (key, _parse_method_parameter(key, options, parameter)) for key, parameter in method.PARAMETERS.items()
        ),
        layers=parse_layers(options.get("layers", method.LAYERS)),
        heads=parse_index_selection("heads", options.get("heads", "all"), ["all"]),
        queries=_parse_choice(f"queries of {name}", options.get("queries", method.QUERIES[0]), method.QUERIES),
        control=options.get("control"),
    )
    check_control(step)
    return step


def _parse_tuned_step(option_text: str, overrides: dict[str, str]) -> Step:
    """Parse the options of `tuned`. The file's path keeps its letter case, and may contain commas and plus signs."""
    file_match = re.search(r"\bfile\s*=(.*?)(?=,\s*\w+\s*=|$)", option_text, re.IGNORECASE | re.DOTALL)
    path = (overrides.get("file") or (file_match[1] if file_match else "")).strip()
    if not path:
        raise UserError("Name the file that `tune` wrote, as in tuned:file=gains.safetensors.")
    options = _parse_options(option_text.replace(file_match[0], "") if file_match else option_text) | overrides
    _check_keys(gains.TUNED_STEP_NAME, options, ["file", "control"])
    return gains.TunedStep.from_path(Path(path).expanduser(), options.get("control"))


def _check_keys(name: str, options: dict[str, str], valid_keys: list[str]) -> None:
    for key in options:
        if key not in valid_keys:
            raise create_unknown_name_error(f"key of {name}", key, valid_keys)


def _parse_method_parameter(key: str, options: dict[str, str], parameter: Parameter) -> Ramp:
    low, high = parameter.low, parameter.high
    text = options.get(key, str(parameter.default))
    first, last = _parse_ramp(key, text, lambda value: low <= value <= high, f"from {low:g} to {high:g}")
    if first != last and not parameter.by_layer:
        raise UserError(f"{key} is the same in every layer, so it takes one number, got {text}.")
    return first, last


def _parse_ramp(key: str, text: str, is_valid: Callable[[float], bool], valid_range: str) -> Ramp:
    first, dots, last = text.partition("..")
    try:
        ramp = float(first), float(last if dots else first)
    except ValueError:
        raise UserError(
            f"{key} must be a number, or a ramp such as 1..3 that changes from the first layer to the last, got "
            f"{text!r}."
        ) from None
    if not all(map(is_valid, ramp)):
        raise UserError(f"{key} must be {valid_range}, got {text}.")
    return ramp


def _parse_choice(key: str, text: str, names: Iterable[str]) -> str:
    if text not in names:
        raise create_unknown_name_error(key, text, names)
    return text


def parse_layers(text: str) -> IndexSelection:
    """Parse `text`, which is a name in `NAMED_LAYERS`, an open range such as "2-", or indices such as "0,8-15"."""
    if open_range := re.fullmatch(r"\s*(\d{1,4})\s*-\s*", text):
        return f"{int(open_range[1])}-" if int(open_range[1]) else "all"
    return parse_index_selection("layers", text, NAMED_LAYERS)


def parse_index_selection(key: str, text: str, names: Iterable[str]) -> IndexSelection:
    """Parse `text`, the value of the option `key`, as one of `names` or as indices such as "0,8-15"."""
    if text in names:
        return text
    indices: set[int] = set()
    for part in text.split(","):
        if not (span := re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", part)):
            raise create_unknown_name_error(key, text, [*names, "indices such as 0,8-15"])
        first, last = int(span[1]), int(span[2] or span[1])
        if max(first, last) > MAX_INDEX:
            raise UserError(f"{key}={part} is out of range: an index must be between 0 and {MAX_INDEX}.")
        if first > last:
            raise UserError(f"{key}={part} is an empty range. Write the smaller number first.")
        indices.update(range(first, last + 1))
    return tuple(sorted(indices))


def check_has_image_keys(config: Any) -> None:
    """Raise `UserError` unless the decoder of `config` has replaceable self-attention over image tokens."""
    if (
        not get_family(config).image_keys
        or getattr(config, "image_token_id", None) is None
        or config.is_encoder_decoder
    ):
        raise UserError(
            f"{config.model_type} has no image tokens in its decoder's self-attention to reweight, record or "
            "patch. It can only be evaluated without interventions."
        )
    check_attention_replaceable(config)


def check_compatibility(intervention: Intervention, config: Any) -> None:
    """Raise `UserError` if the model of `config` does not support `intervention`, or would be unaffected by it."""
    if not intervention.needs_image_keys:
        for step in intervention.steps:
            step.check_config(config)
        return
    check_has_image_keys(config)
    if intervention.uses_mask and not get_family(config).views:
        raise UserError(
            f"{intervention} needs to know which pixels each token covers; {config.model_type}'s are unknown. "
            "Choose a reweighting that reads no mask, such as amplify."
        )
    decoder, used_heads = DecoderSpec.from_config(config), set[tuple[int, int]]()
    for step in intervention.steps:
        step.check_config(config)
        _check_placement(step, decoder)
        if step.is_bias or step.site in PER_KEY_HOOK_POINTS:  # each of these overwrites a head's weights
            heads = set(product(step.find_affected_layers(decoder), resolve_indices(step.heads, decoder.heads)))
            if heads & used_heads:
                layer, head = min(heads & used_heads)
                raise UserError(
                    f"{intervention} puts two operations on layer {layer}, head {head}. Give them different layers "
                    "or heads, or separate --reweight options."
                )
            used_heads |= heads


def check_weights(intervention: Intervention, model: Any) -> None:
    """Raise `UserError` if `intervention` was tuned for other weights than those of `model`."""
    for step in intervention.steps:
        step.check_weights(model)


def _check_placement(step: Step, decoder: DecoderSpec) -> None:
    for key, selection, size in (
        ("layers", step.layers, len(decoder.layer_types)),
        ("heads", step.heads, decoder.heads),
    ):
        if isinstance(selection, tuple) and max(selection) >= size:
            raise UserError(f"{step}: this model has {key} 0 to {size - 1}.")
    if step.site in NON_LAYER_HOOK_POINTS and step.layers != "all":
        raise UserError(f"{step}: {step.site} has no layers to choose from. Omit `layers`.")
    if step.site not in (None, *ATTENTION_HOOK_POINTS) and step.heads != "all":
        raise UserError(f"{step}: {step.site} has no heads to choose from. Omit `heads`.")
    if step.site == HookPoint.IMAGE_FEATURES and step.queries != "all":
        raise UserError(f"{step}: the positions of queries={step.queries} hold no image token. Omit `queries`.")
    if not step.find_affected_layers(decoder):
        raise UserError(
            f"{step} hits no attention layer. Set `layers` to some of this model's: {decoder.attention_layers}."
        )


def _get_revision(intervention: Intervention, config: Any) -> str:
    """Return the tag that separates the run id from those of stored runs with another result, or "" if none exist."""
    revisions = [_get_placement_revision(intervention, config)]
    if intervention.adaptation and intervention.adaptation.reads_whole_reply:
        revisions.append(FIRST_MENTION_REVISION)
    return "+".join(filter(None, revisions))


def _get_placement_revision(intervention: Intervention, config: Any) -> str:
    """Return the revision for stored runs in which `intervention` acted on the wrong layers or queries, or ""."""
    if intervention.is_neutral:  # NEUTRAL_REVISION is newer than these revisions
        return ""
    decoder = DecoderSpec.from_config(config)
    indexed_layers = [
        index for index, layer_type in enumerate(decoder.layer_types) if layer_type == "indexed_attention"
    ]
    skipped_layers = {*decoder.kv_consumer_layers, *indexed_layers}
    for step in intervention.steps:
        if (step.is_bias or step.site in ATTENTION_HOOK_POINTS) and skipped_layers.intersection(
            step.find_affected_layers(decoder)
        ):
            return ALL_LAYERS_REVISION
        if step.queries == "text" and get_family(config).bidirectional_end_token:
            return IMAGE_SUFFIX_REVISION
    return ""
