"""Interventions that replace hidden states with recorded ones, or ablate attention heads."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eval.hooks.points import HookPoint
from eval.hooks.tokens import Layer, TokenInfo
from eval.interventions.intervention import Intervention
from eval.interventions.operations import acts_on
from eval.interventions.step import OperationStep
from eval.models.processor import Prompt
from vlm_count.errors import UserError
from vlm_count.names import as_list, find_name


def patch(
    states: Any, layers: int | Iterable[int], positions: Any = None, queries: str = "all", reply_tokens: int = 0
) -> Intervention:
    """Return an intervention that replaces the hidden states that enter some layers.

    Args:
        states: An array of shape [positions, layers, width] for a prompt of the same length, as a `Recorder` of
            `layer_input` at `prompt` returns it.
        layers: The index or indices of the layers whose input is replaced.
        positions: The positions to replace, as indices or a boolean mask. The default is all of them.
        queries: "all", or "text" if all `positions` follow the image, which lets runs share the image's prefill.
        reply_tokens: The number of positions by which `states` extends past the prompt, to patch the reply's first
            tokens too.
    """
    queries = find_name("queries", queries, ["all", "text"])
    layer_indices = tuple(sorted(map(int, as_list(layers))))
    if np.ndim(states) != 3:
        raise UserError(f"states must have the shape [positions, layers, width], got {tuple(np.shape(states))}.")
    layer_count = np.shape(states)[1]
    if not layer_indices or not 0 <= layer_indices[0] <= layer_indices[-1] < layer_count:
        raise UserError(
            f"layers must be indices between 0 and {layer_count - 1} for states of shape {tuple(np.shape(states))} "
            f"[positions, layers, width], got {layer_indices}."
        )
    source_states = torch.as_tensor(states)[:, list(layer_indices)].float()  # [positions, patched layers, width]
    is_patched = torch.zeros(len(source_states), dtype=torch.bool)
    is_patched[slice(None) if positions is None else torch.as_tensor(np.asarray(positions))] = True

    @acts_on(HookPoint.LAYER_INPUT)
    def replace_states(layer: Layer, tokens: TokenInfo, values: Tensor) -> Tensor:
        index = tokens.index.cpu()
        is_replaced = (index < len(source_states)) & is_patched[index.clamp(max=len(source_states) - 1)]
        values[is_replaced] = source_states[index[is_replaced], layer_indices.index(layer.index)].to(values)
        return values

    def check_prompt(prompt: Prompt) -> None:
        if len(prompt.ids) != (length := len(source_states) - reply_tokens):
            raise UserError(f"The patch has states for {length} positions, and this prompt has {len(prompt.ids)}.")
        if queries == "text" and is_patched[: prompt.image_end].any():
            raise UserError(f"A patch with queries='text' can only change positions from {prompt.image_end} on.")

    content_digest = hashlib.sha256(
        source_states.contiguous().numpy().tobytes() + is_patched.numpy().tobytes()
    ).hexdigest()
    step = OperationStep(
        name="patch",
        operation=replace_states,
        code_digest=content_digest,
        layers=layer_indices,
        queries=queries,
        prompt_check=check_prompt,
    )
    return Intervention((step,))


def ablate_heads(heads: Mapping[int, Iterable[int]]) -> Intervention:
    """Return an intervention that zeroes the output of `heads` (head indices by layer index) at every position."""

    @acts_on(HookPoint.HEAD_OUTPUT)
    def zero_outputs(layer: Layer, tokens: TokenInfo, outputs: Tensor) -> Tensor:
        return torch.zeros_like(outputs)

    return Intervention(
        tuple(
            OperationStep(name="knock_out", operation=zero_outputs, layers=(layer,), heads=tuple(sorted(heads[layer])))
            for layer in sorted(heads)
        )
    )
