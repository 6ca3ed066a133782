"""The built-in operations and their controls.

An operation maps a layer and its tokens to one log-weight per slot, which is applied as a bias in fused attention. An
operation decorated with `acts_on` also receives the values at that site, and returns their replacement.

The function names and parameter names of the built-in operations are the names and keys of a spec.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from eval.hooks.points import HookPoint
from eval.hooks.tokens import Layer, Tokens
from vlm_count.names import find_name

# One float16 epsilon, and an eighth of bfloat16's. A smaller factor leaves many bfloat16 outputs rounded as before.
NEUTRAL_FACTOR = 1 + 2**-10


@dataclass(frozen=True)
class AttentionMassTarget:
    """A bias that gives the slots with a finite log-weight exactly `target` of each attention row in total.

    The other slots share the remainder. With the default `target` of 1, this is an ordinary additive bias.
    """

    log_weights: torch.Tensor  # [slots], or for tuned gains [heads, slots]
    target: float = 1.0


Operation = Callable[..., torch.Tensor | AttentionMassTarget]
LogWeightFunction = Callable[[Tokens], torch.Tensor]


@dataclass(frozen=True)
class OperationMetadata:
    """What `acts_on` declares about an operation."""

    site: HookPoint | None = None  # None for a bias
    uses_mask: bool = False


def acts_on(site: str, uses_mask: bool = False) -> Callable[[Operation], Operation]:
    """Return a decorator for an operation `function(layer, tokens, values, ...)` that edits the values at a site.

    Args:
        site: "image_features", "layer_input", "attention_scores", "attention_weights", "head_output" or "logits".
        uses_mask: Whether the operation reads the object mask, as through `tokens.on_object` or `tokens.cover`.
    """
    metadata = OperationMetadata(HookPoint(find_name("site", site, HookPoint)), uses_mask)

    def attach_metadata(operation: Operation) -> Operation:
        vars(operation)["placement"] = metadata
        return operation

    return attach_metadata


def get_operation_metadata(operation: Operation) -> OperationMetadata:
    """Return what `acts_on` declared for `operation`, or the metadata of a bias if it is undecorated."""
    return getattr(operation.func if isinstance(operation, partial) else operation, "placement", OperationMetadata())


def amplify(layer: Layer, tokens: Tokens, factor: float = 2.0) -> torch.Tensor:
    """Multiply the attention to the image `tokens` in `layer` by `factor`, before renormalization."""
    return tokens.is_image * math.log(factor)


def suppress(layer: Layer, tokens: Tokens, factor: float = 0.5) -> torch.Tensor:
    """Do the same as `amplify` for `layer` and `tokens`, with a default `factor` below 1."""
    return amplify(layer, tokens, factor)


def focus(layer: Layer, tokens: Tokens) -> torch.Tensor:
    """Restrict the attention in `layer` to the image `tokens`."""
    return tokens.is_image.log()


def balance(layer: Layer, tokens: Tokens, target: float = 0.4) -> AttentionMassTarget:
    """Give the image `tokens` the fraction `target` of each attention row in `layer`."""
    return AttentionMassTarget(focus(layer, tokens), target)


def mask(layer: Layer, tokens: Tokens, factor: float = 2.0, background: float = 0.5) -> torch.Tensor:
    """Multiply the attention in `layer` by `factor` for `tokens` on objects, and by `background` for the other image
    tokens.
    """
    return torch.where(tokens.on_object, factor, torch.where(tokens.is_image, background, 1.0)).log()


def neutral(layer: Layer, tokens: Tokens) -> torch.Tensor:
    """Amplify the image `tokens` in `layer` by a negligible factor, to measure the noise floor.

    Attention accumulates in float32, so its outputs round differently, as under any real intervention. A factor that is
    equal for all tokens would cancel in the softmax before that rounding.
    """
    return amplify(layer, tokens, NEUTRAL_FACTOR)


_BUILTIN_OPERATIONS: list[Operation] = [amplify, suppress, focus, balance, mask, neutral]
OPERATIONS = {operation.__name__: operation for operation in _BUILTIN_OPERATIONS}

# By parameter of the built-in operations: a predicate for valid values, and the range as error messages state it.
PARAMETER_RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "factor": (lambda value: 1e-10 <= value <= 1e10, "from 1e-10 to 1e10"),
    "background": (lambda value: 0 <= value <= 1e10, "from 0 to 1e10"),
    "target": (lambda value: 0 < value < 1, "between 0 and 1"),
}


def _transform_image_weights(
    weights: torch.Tensor, tokens: Tokens, transform: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    return weights.masked_scatter(tokens.is_image, transform(weights[tokens.is_image]))


def _apply_question_control(compute_weights: LogWeightFunction, tokens: Tokens) -> torch.Tensor:
    return compute_weights(tokens.with_roles_swapped)


def _apply_random_control(compute_weights: LogWeightFunction, tokens: Tokens) -> torch.Tensor:
    generator = tokens.generator()
    signs = torch.randint(2, (tokens.image_tokens,), generator=generator) * 2 - 1

    def randomize_weights(weights: torch.Tensor) -> torch.Tensor:
        # A knockout has no inverse, so an equal number of random tokens is knocked out.
        is_knocked_out = weights == -torch.inf
        is_random_knockout = is_knocked_out[torch.randperm(tokens.image_tokens, generator=generator)]
        return (weights.masked_fill(is_knocked_out, 0) * signs).masked_fill(is_random_knockout, -torch.inf)

    return _transform_image_weights(compute_weights(tokens), tokens, randomize_weights)


def _apply_shuffled_control(compute_weights: LogWeightFunction, tokens: Tokens) -> torch.Tensor:
    order = torch.randperm(tokens.image_tokens, generator=tokens.generator())
    return _transform_image_weights(compute_weights(tokens), tokens, lambda weights: weights[order])


def _apply_turned_control(compute_weights: LogWeightFunction, tokens: Tokens) -> torch.Tensor:
    return compute_weights(tokens.with_mask_rotated)


def _apply_uniform_control(compute_weights: LogWeightFunction, tokens: Tokens) -> torch.Tensor:
    return _transform_image_weights(
        compute_weights(tokens), tokens, lambda weights: weights.exp().mean().log().expand_as(weights)
    )


CONTROLS: dict[str, Callable[[LogWeightFunction, Tokens], torch.Tensor]] = {
    "question": _apply_question_control,
    "random": _apply_random_control,
    "shuffled": _apply_shuffled_control,
    "turned": _apply_turned_control,
    "uniform": _apply_uniform_control,
}
