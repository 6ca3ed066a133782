"""The hooked attention function, and installation of all hooks on a model's text decoder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_MAPPING, AttentionInterface, AttentionMaskInterface

from eval.compat import eager_mask, get_attention_implementation, sdpa_attention_forward, sdpa_mask
from eval.hooks.bias import (
    apply_attention_weights,
    attend_with_folded_heads,
    attend_with_grouped_heads,
    compute_attention_scores,
    compute_masked_softmax,
    without_cudnn_attention,
)
from eval.hooks.context import AttentionOutput, ForwardContext, QuerySelection, get_forward_context
from eval.hooks.points import PER_KEY_HOOK_POINTS, Edit, HookPoint
from eval.models.architectures import DecoderSpec
from vlm_count.errors import UserError, summarize_exception

MAX_QUERIES_TO_FOLD = 16
# transformers rejects a name that contains "sdpa" for a decoder whose attention SDPA cannot compute.
ATTENTION_NAME, SOFTCAP_ATTENTION_NAME = "vlm_count_sdpa", "vlm_count_capped"
SOFTCAP_DECODERS = {"gemma2"}  # they differ from SDPA only by a soft cap on the scores


class StopForward(Exception):
    """Ends a pass that is run only to fill the cache."""


def compute_hooked_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Compute attention with the current forward context's bias, edits and recorders.

    `module`, `query`, `key`, `value`, `attention_mask` and `options` follow transformers' attention interface.
    The output is [batch, queries, heads, head width].
    """
    context = get_forward_context()
    if context is None:
        call = _AttentionCall(module, query, key, value, attention_mask, options)
        return call.compute_output(query, key, value, attention_mask), None
    layer = module.layer_idx
    context.attention_call_count += 1
    if layer == context.stop_at_layer:
        raise StopForward
    mask = context.get_attention_mask(layer).to(query.device) if context.get_attention_mask else attention_mask
    call = _AttentionCall(module, query, key, value, mask, options)
    if context.biased_attention and context.biased_attention.is_active[layer]:
        visible = call.get_boolean_mask(query.shape[2])
        output = context.biased_attention.apply_kernel(call.compute_output, layer, query, key, value, visible)
    else:
        output = call.compute_output(query, key, value, mask)
    for edit, selection in _get_per_key_edits(context, layer):
        output = _scatter_edited_values(output, _compute_edited_output(call, context, edit, selection), edit, selection)
    _record_attention(call, context, layer)
    output = context.run_hooks(HookPoint.HEAD_OUTPUT, layer, output)
    if context.observer:
        context.observer(AttentionOutput(layer, partial(_compute_hooked_weights, call, context), value, output))
    return output, None


@dataclass(frozen=True)
class _AttentionCall:
    """The arguments of one call. `compute_weights` and `compute_output` have the signature of a `Kernel`."""

    module: Any
    query: Tensor  # [batch, heads, queries, head width]
    key: Tensor  # [batch, key heads, keys, head width]
    value: Tensor
    mask: Tensor | None  # [batch or 1, 1, queries, keys]; None means causal
    options: dict[str, Any]

    def get_boolean_mask(self, query_count: int) -> Tensor:
        """Return the last `query_count` rows of the mask."""
        if self.mask is not None:
            rows = self.mask[:, :, -query_count:]
            return rows if rows.dtype == torch.bool else rows == 0
        key_count = self.key.shape[2]
        ones = torch.ones(1, 1, query_count, key_count, dtype=torch.bool, device=self.query.device)
        return ones.tril(key_count - query_count)

    def compute_scores(self, query: Tensor, key: Tensor) -> Tensor:
        """Return the scores of `query` and `key`: [batch, heads, queries, keys]."""
        scale = self.options.get("scaling") or query.shape[-1] ** -0.5
        return compute_attention_scores(query, key, scale, self.options.get("softcap"))

    def compute_weights(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        """Return the weights of `query` and `key` under `mask`, ignoring `value`: [batch, queries, heads, keys]."""
        return compute_masked_softmax(self.compute_scores(query, key), mask).transpose(1, 2)

    def compute_output(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """Run the fastest suitable kernel on `query`, `key`, `value` and `mask`."""
        if self.options.get("softcap") is not None:
            mask = self.get_boolean_mask(query.shape[2]) if mask is None else mask
            return apply_attention_weights(self.compute_weights(query, key, value, mask), value)
        with without_cudnn_attention():
            if mask is not None and 1 < query.shape[2] <= MAX_QUERIES_TO_FOLD:
                return attend_with_folded_heads(query, key, value, mask, self.options.get("scaling"))
            if mask is not None and query.is_cpu and query.shape[2] > 1:
                return attend_with_grouped_heads(query, key, value, mask, self.options.get("scaling"))
            output: Tensor = sdpa_attention_forward(self.module, query, key, value, mask, **self.options)[0]
            return output

    def compute_selected_scores(self, selection: QuerySelection) -> tuple[Tensor, Tensor]:
        """Return the scores of only `selection`, [positions, heads, keys] with 0 on masked keys, and their mask."""
        index, span = selection.get_indices(), selection.span
        visible = self.get_boolean_mask(span).expand(len(self.query), -1, -1, -1).transpose(1, 2)[index]
        return self.compute_scores(self.query[:, :, -span:], self.key).transpose(1, 2)[index] * visible, visible


def _get_per_key_edits(context: ForwardContext, layer: int) -> list[tuple[Edit, QuerySelection]]:
    return [pair for site in PER_KEY_HOOK_POINTS for pair in context.get_edits(site, layer)]


def _compute_edited_weights(
    call: _AttentionCall, context: ForwardContext, edit: Edit, selection: QuerySelection
) -> Tensor:
    """Return [positions, heads, keys]. No edit can override the model's mask."""
    layer, tokens = call.module.layer_idx, selection.get_token_info(call.query.device, call.key.shape[2])
    scores, visible = call.compute_selected_scores(selection)
    if edit.site == HookPoint.ATTENTION_SCORES:
        return compute_masked_softmax(context.apply_edit(edit, layer, tokens, scores), visible)
    return context.apply_edit(edit, layer, tokens, compute_masked_softmax(scores, visible)) * visible


def _compute_edited_output(
    call: _AttentionCall, context: ForwardContext, edit: Edit, selection: QuerySelection
) -> Tensor:
    edited_weights = _compute_edited_weights(call, context, edit, selection)
    weights = edited_weights.new_zeros(len(call.query), selection.span, *edited_weights.shape[1:])
    weights[selection.get_indices()] = edited_weights
    return apply_attention_weights(weights, call.value)[selection.get_indices()]


def _scatter_edited_values(values: Tensor, edited: Tensor, edit: Edit, selection: QuerySelection) -> Tensor:
    """Write `edited` [positions, heads, ...] into a copy of `values` [batch, trailing queries, heads, ...]."""
    rows, columns = selection.get_indices()
    in_range, values = columns >= -values.shape[1], values.clone()
    heads = list(edit.heads or range(values.shape[2]))
    values[rows[in_range, None], columns[in_range, None], heads] = edited[in_range.tolist()][:, heads].to(values.dtype)
    return values


def _compute_hooked_weights(call: _AttentionCall, context: ForwardContext, query_count: int) -> Tensor:
    """Return the weights of the last `query_count` queries, with bias and edits: [batch, queries, heads, keys]."""
    layer, query = call.module.layer_idx, call.query.detach()[:, :, -query_count:]
    arguments = query, call.key.detach(), call.value, call.get_boolean_mask(query_count)
    if context.biased_attention and context.biased_attention.is_active[layer]:
        weights = context.biased_attention.apply_kernel(call.compute_weights, layer, *arguments)
    else:
        weights = call.compute_weights(*arguments)
    for edit, selection in _get_per_key_edits(context, layer):
        edited_weights = _compute_edited_weights(call, context, edit, selection).detach()
        weights = _scatter_edited_values(weights, edited_weights, edit, selection)
    return weights


def _record_attention(call: _AttentionCall, context: ForwardContext, layer: int) -> None:
    """Record the scores without the intervention, and the weights with it."""
    device, key_count = call.query.device, call.key.shape[2]
    for recording, selection in context.get_recordings(HookPoint.ATTENTION_SCORES, layer):
        scores, visible = call.compute_selected_scores(selection)
        scores = scores.masked_fill(~visible, -torch.inf)
        recording.add_layer(layer, selection.get_token_info(device, key_count), scores)
    for recording, selection in context.get_recordings(HookPoint.ATTENTION_WEIGHTS, layer):
        weights = _compute_hooked_weights(call, context, selection.span)[selection.get_indices()]
        recording.add_layer(layer, selection.get_token_info(device, key_count), weights)


def check_attention_replaceable(config: Any) -> None:
    """Raise `UserError` if `config` shows that `compute_hooked_attention` cannot compute its decoder's attention."""
    if "text_config" not in config.sub_configs:
        raise _create_attention_error(config, "it has no config of its own")
    text_config = config.text_config
    decoder_class = MODEL_MAPPING.get(type(text_config), None)
    if text_config.model_type not in SOFTCAP_DECODERS and not getattr(decoder_class, "_supports_sdpa", True):
        raise _create_attention_error(config, "it is not scaled dot-product attention")
    if layer_types := DecoderSpec.from_config(config).unsupported_layer_types:
        raise _create_attention_error(config, f"its layers of type {', '.join(layer_types)} are not supported")


def _create_attention_error(config: Any, cause: str) -> UserError:
    return UserError(f"The attention of {config.model_type}'s decoder cannot be replaced: {cause}.")


@contextmanager
def install_hooks(model: Any) -> Iterator[None]:
    """Connect every hook point of `model` to the current forward context, and restore the model on exit."""
    check_attention_replaceable(model.config)
    text_config = model.config.text_config
    original_name = get_attention_implementation(text_config)
    has_softcap = text_config.model_type in SOFTCAP_DECODERS
    name = SOFTCAP_ATTENTION_NAME if has_softcap else ATTENTION_NAME
    # transformers' registries are process-wide, so they are not changed on import.
    AttentionInterface.register(name, compute_hooked_attention)
    AttentionMaskInterface.register(name, eager_mask if has_softcap else sdpa_mask)
    try:
        model.set_attn_implementation({"text_config": name})
    except ValueError as error:
        raise _create_attention_error(model.config, summarize_exception(error)) from error
    try:
        with _register_module_hooks(model):
            yield
    finally:
        model.set_attn_implementation({"text_config": original_name})


@contextmanager
def _register_module_hooks(model: Any) -> Iterator[None]:
    layers = getattr(model.get_decoder(), "layers", [])
    with ExitStack() as hooks:
        hooks.enter_context(model.get_decoder().register_forward_pre_hook(_keep_all_positions, with_kwargs=True))
        for index, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_pre_hook(partial(_run_layer_input_hooks, index)))
        if layers:
            hooks.enter_context(layers[-1].register_forward_hook(partial(_record_last_layer_output, len(layers))))
        hooks.enter_context(model.get_output_embeddings().register_forward_pre_hook(_store_final_states))
        hooks.enter_context(model.register_forward_hook(_run_logits_hooks))
        yield


def _keep_all_positions(decoder: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """Gemma 4 runs only the last `logits_to_keep` positions through its last layers. The hooks need all of them."""
    return (args, kwargs | {"logits_to_keep": 0}) if "logits_to_keep" in kwargs else None


def _run_layer_input_hooks(index: int, layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if not (args and (context := get_forward_context())):
        return None
    states = args[0]  # [batch, queries, width]
    if index == 0:
        states = context.run_hooks(HookPoint.IMAGE_FEATURES, 0, states)
    return context.run_hooks(HookPoint.LAYER_INPUT, index, states), *args[1:]


def _record_last_layer_output(layer_count: int, layer: Any, args: Any, output: Any) -> None:
    if context := get_forward_context():
        context.run_hooks(HookPoint.LAYER_INPUT, layer_count, output[0] if isinstance(output, tuple) else output)


def _store_final_states(layer: Any, args: tuple[Any, ...]) -> None:
    if context := get_forward_context():
        context.final_states = args[0]


def _run_logits_hooks(model: Any, args: Any, output: Any) -> Any:
    if (context := get_forward_context()) and getattr(output, "logits", None) is not None:
        output.logits = context.run_hooks(HookPoint.LOGITS, 0, output.logits)  # [batch, trailing queries, vocabulary]
    return output
