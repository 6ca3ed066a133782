"""Hooks inside `model.generate` or a direct forward call, where transformers builds the batch and the cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from eval.hooks.attention import install_hooks
from eval.hooks.bias import AttentionBias
from eval.hooks.context import (
    ContextHolder,
    ForwardContext,
    are_hooks_disabled,
    disable_hooks,
    set_forward_context,
    stack_biases,
    to_keyword_arguments,
)
from eval.hooks.points import ContrastiveDecoding, HookConfig
from eval.hooks.recorders import Recorder
from eval.hooks.tokens import PADDING, Token, TokenTable, build_next_token, build_prompt_tokens
from eval.models.architectures import FIRST_IMAGE, DecoderSpec
from vlm_count.errors import UserError

# Maps the unpadded token ids of a batch's prompts to each prompt's slots and hook config.
PromptResolver = Callable[[list[np.ndarray]], list[tuple[np.ndarray, HookConfig]]]
_HOOKED_MODELS: set[Any] = set()  # those inside `hook_model_calls`


def has_generation_hooks(model: Any) -> bool:
    """Return whether `model` is inside `hook_model_calls`."""
    return model in _HOOKED_MODELS


@contextmanager
def hook_model_calls(
    model: Any,
    resolve_prompts: PromptResolver,
    recorders: Sequence[Recorder] = (),
    contrast: ContrastiveDecoding | None = None,
) -> Iterator[ContextHolder]:
    """Give each call of a model a forward context, and yield the holder of the latest one.

    Args:
        model: The model to hook.
        resolve_prompts: Called once for each new batch of prompts.
        recorders: The recorders to run in each call.
        contrast: The contrastive decoding of every prompt's hook config.
    """
    if has_generation_hooks(model):  # the inner intervention would silently replace the outer one
        raise UserError("This model is already being reweighted. Join the two with +, or leave `reweighted` first.")
    with install_hooks(model), set_forward_context(None) as holder:
        layer_count = len(DecoderSpec.from_config(model.config).layer_types)
        tracker = _GenerationTracker(resolve_prompts, holder, layer_count, recorders)
        contrast_pass = contrast and _ContrastPass(model, contrast, tracker)
        _HOOKED_MODELS.add(model)
        try:
            with (
                model.base_model.register_forward_pre_hook(tracker.update_context, with_kwargs=True),
                model.register_forward_hook(tracker.check_hooks_ran),
                contrast_pass.install_hooks() if contrast_pass else nullcontext(),
            ):
                yield holder
                tracker.check_hooks_ran()  # a wrapper that calls `forward` directly, as PEFT does, skips that hook
                if contrast_pass and contrast_pass.call_count < tracker.call_count:
                    raise UserError(
                        "A method with a second pass needs the model itself to be called, or its `generate`."
                    )
        finally:
            _HOOKED_MODELS.remove(model)


class _GenerationTracker:
    """Builds a forward context for each call of the model, as `generate` extends the sequences."""

    def __init__(
        self, resolve_prompts: PromptResolver, holder: ContextHolder, layer_count: int, recorders: Sequence[Recorder]
    ) -> None:
        self.resolve_prompts, self.holder = resolve_prompts, holder
        self.layer_count, self.recorders = layer_count, recorders
        self.prompt_ids: Tensor | None = None
        self.keys = TokenTable.from_rows([[Token()]])
        self.hook_configs: list[HookConfig] = []
        self.bias: AttentionBias | None = None
        self.sequence_length = self.call_count = 0

    def update_context(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Build the context for a call of `module` with `args` and `kwargs`."""
        if are_hooks_disabled():
            return
        self.call_count += 1
        input_ids, cache = args[0] if args else kwargs.get("input_ids"), kwargs.get("cache")
        cached_length = 0 if cache is None else int(cache.get_seq_length())
        if input_ids is None or (cached_length and cached_length != self.sequence_length):
            raise UserError("A reweighting needs the prompt's input_ids whole: no inputs_embeds, no prefilled cache.")
        if cache is not None and not isinstance(cache, DynamicCache):
            raise UserError(f"A reweighting needs the default, dynamic cache, got {type(cache).__name__}.")
        if not cached_length and not self._is_uncached_step(input_ids):
            self._start_prompts(input_ids, kwargs.get("attention_mask"))
        self.sequence_length = cached_length + input_ids.shape[1]
        while self.keys.width < self.sequence_length:
            next_tokens = [[build_next_token(Token(*fields), token_id=0)] for fields in self.keys.cells[:, -1]]
            self.keys = self.keys.append_columns(TokenTable.from_rows(next_tokens))
        queries = self.keys.take_last(input_ids.shape[1])
        self.holder.current = ForwardContext(
            self.hook_configs, queries, self.keys, self.layer_count, self.recorders, self.bias
        )

    def check_hooks_ran(self, *_: object) -> None:
        """Raise `UserError` if the latest call bypassed a hook."""
        if self.holder.current:
            self.holder.current.check_hooks_ran()

    def _start_prompts(self, input_ids: Tensor, attention_mask: Any) -> None:
        has_mask = torch.is_tensor(attention_mask) and attention_mask.shape == input_ids.shape
        pad_counts = (attention_mask != 0).int().argmax(dim=1).tolist() if has_mask else [0] * len(input_ids)
        prompts = [row[pad_count:] for row, pad_count in zip(input_ids.cpu().numpy(), pad_counts, strict=True)]
        resolved = self.resolve_prompts(prompts)
        rows = [build_prompt_tokens(prompt, slots) for prompt, (slots, _) in zip(prompts, resolved, strict=True)]
        padding = [Token()] * input_ids.shape[1]
        self.prompt_ids = input_ids
        self.keys = TokenTable.from_rows([padding + row for row in rows]).take_last(input_ids.shape[1])
        self.hook_configs = [hook_config for _, hook_config in resolved]
        self.bias = stack_biases(self.hook_configs, self.layer_count)

    def _is_uncached_step(self, input_ids: Tensor) -> bool:
        """Return whether `input_ids` extend the previous call's by one token, as with `use_cache=False`."""
        if self.prompt_ids is None or input_ids.shape[1] != self.sequence_length + 1:
            return False
        return torch.equal(input_ids[:, : self.prompt_ids.shape[1]], self.prompt_ids)


class _ContrastPass:
    """Runs the second pass of contrastive decoding after each call of the model, with a separate cache."""

    def __init__(self, model: Any, contrast: ContrastiveDecoding, tracker: _GenerationTracker) -> None:
        self.model, self.contrast, self.tracker = model, contrast, tracker
        self.call_count = 0
        self._encode_images = model.base_model.get_image_features
        self._cache: Any = None
        self._vision_call: tuple[dict[str, Any], list[Tensor]] | None = None  # its arguments and features
        self._noisy_encoding: Any = None

    @contextmanager
    def install_hooks(self) -> Iterator[None]:
        """Hook the model, and capture the vision tower's arguments, since `generate` encodes before its first call."""

        @wraps(self._encode_images)
        def capture_vision_call(*args: Any, **kwargs: Any) -> Any:
            output = self._encode_images(*args, **kwargs)
            if not args and not self.contrast.removes_image:
                self._vision_call, self._noisy_encoding = (kwargs, list(output.pooler_output)), None
            return output

        with (
            override_method(self.model.base_model, "get_image_features", capture_vision_call),
            self.model.register_forward_hook(self._apply_contrast, with_kwargs=True),
        ):
            yield

    def _apply_contrast(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        inputs: dict[str, Any] = to_keyword_arguments(args, kwargs) | {"labels": None, "logits_to_keep": 1}
        if inputs["input_ids"].shape[1] == self.tracker.keys.width:  # whole sequences, so nothing is cached
            self._cache = None
        with disable_hooks():
            build_inputs = self._build_text_inputs if self.contrast.removes_image else self._build_noisy_inputs
            contrast_output = model.forward(**build_inputs(inputs) | {"cache": self._cache})
        self._cache, self.call_count = contrast_output.cache, self.call_count + 1
        if output.cache is not None:
            output.cache.reorder_cache = _reject_beam_search
        last_logits = self.contrast.combine_logits(output.logits[:, -1:], contrast_output.logits[:, -1:])
        output.logits = torch.cat([output.logits[:, :-1].float(), last_logits], dim=1)
        return output

    def _build_text_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        keys, device = self.tracker.keys, inputs["input_ids"].device
        is_text = torch.tensor((keys["owner"] != PADDING) & (keys["slot"] < FIRST_IMAGE), device=device)
        text_inputs = self.contrast.remove_image_tokens(inputs, is_text)
        positions = (text_inputs["attention_mask"].cumsum(dim=1) - 1).clamp(min=0)
        options = {name: inputs.get(name) for name in ("use_cache", "logits_to_keep")}
        return {**text_inputs, **options, "position_ids": positions[:, -text_inputs["input_ids"].shape[1] :]}

    def _build_noisy_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if inputs.get("pixel_values") is not None:
            return self.contrast.add_pixel_noise(inputs) | {"mm_encoder_outputs": None}
        if (encoding := (inputs.get("mm_encoder_outputs") or {}).get("image")) is None:
            return inputs
        if self._vision_call is None or not _are_features_equal(encoding.pooler_output, self._vision_call[1]):
            raise UserError("A contrast with a noisy image needs the call's pixel_values, and one reply a prompt.")
        if self._noisy_encoding is None:
            self._noisy_encoding = self._encode_images(**self.contrast.add_pixel_noise(self._vision_call[0]))
        return inputs | {"mm_encoder_outputs": {"image": self._noisy_encoding}}


def _are_features_equal(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return len(first) == len(second) and all(a.equal(b.to(a.device)) for a, b in zip(first, second, strict=True))


def _reject_beam_search(_: Tensor) -> None:
    raise UserError("A method with a second pass cannot follow beam search. Use num_beams=1.")


@contextmanager
def override_method(module: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace the method `name` of `module` with `replacement`, since a torch hook cannot skip or repeat a call.

    An earlier instance attribute, such as the `forward` that accelerate sets, is restored on exit.
    """
    previous = vars(module).get(name)
    setattr(module, name, replacement)
    try:
        yield
    finally:
        delattr(module, name)
        if previous:
            setattr(module, name, previous)
