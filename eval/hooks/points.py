"""The hook points of a forward pass, and the edits, bias and contrastive decoding that act on one batch row."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from typing import Any

import torch
from torch import Tensor

from eval.hooks.bias import AttentionBias
from eval.hooks.tokens import Layer, TokenInfo, Tokens


class HookPoint(StrEnum):
    """A site in the forward pass. The comments give the shape of its values."""

    IMAGE_FEATURES = "image_features"  # [positions, width], as they enter the decoder
    LAYER_INPUT = "layer_input"  # [positions, width]; a recorder also gets the output of the last layer
    ATTENTION_SCORES = "attention_scores"  # [positions, heads, keys], before the softmax
    ATTENTION_WEIGHTS = "attention_weights"  # [positions, heads, keys]
    HEAD_OUTPUT = "head_output"  # [positions, heads, head width], before the output projection
    LOGITS = "logits"  # [positions, vocabulary]


PER_KEY_HOOK_POINTS = (HookPoint.ATTENTION_SCORES, HookPoint.ATTENTION_WEIGHTS)
ATTENTION_HOOK_POINTS = (*PER_KEY_HOOK_POINTS, HookPoint.HEAD_OUTPUT)
NON_LAYER_HOOK_POINTS = (HookPoint.IMAGE_FEATURES, HookPoint.LOGITS)  # each occurs once per pass, as layer 0


@dataclass(frozen=True)
class Edit:
    """A function that changes the values at one hook point, and the layers, heads and queries that it acts on."""

    site: HookPoint
    layers: frozenset[int]
    heads: tuple[int, ...] | None  # None for all
    first_query: int  # an index into QUERIES
    change: Callable[[Layer, TokenInfo, Tensor], Tensor]
    uses_mask: bool = False
    only_prompt: bool = False  # whether it skips the reply's tokens
    sets_flags: bool = False  # whether `change` returns a flag for each position, and leaves the values unchanged
    counts_changes: bool = False  # whether the fraction of attention rows that it changes is recorded


@dataclass(frozen=True)
class ContrastiveDecoding:
    """Pushes the logits away from those of a second pass, in which the image is noisy or removed.

    The packed batch and the hooks in `model.generate` both build the second pass's inputs and combine the logits
    with these methods. They differ only in how they keep the second pass's KV cache.
    """

    strength: float
    cutoff: float  # tokens below this fraction of the top probability are excluded
    signal: float | None  # the fraction of the pixels' variance that the second pass keeps; None removes the image
    as_noise: bool = False  # the control, which permutes the logit differences over the vocabulary

    @property
    def removes_image(self) -> bool:
        """Whether the second pass uses `remove_image_tokens`, as opposed to `add_pixel_noise`."""
        return self.signal is None

    def add_pixel_noise(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Return the model or vision tower `inputs` with noise in their pixel values."""
        assert self.signal is not None
        return inputs | {"pixel_values": add_noise(inputs["pixel_values"], self.signal)}

    @staticmethod
    def remove_image_tokens(inputs: dict[str, Any], is_text: Tensor) -> dict[str, Tensor]:
        """Return text-only model inputs, padded on the left.

        `mm_token_type_ids` is omitted, or Molmo 2's row and end tokens would still attend bidirectionally.

        Args:
            inputs: Model inputs for the whole sequences, or for one decoding step, whose tokens are all text.
            is_text: The tokens of the whole sequences to keep: [batch, tokens].
        """
        columns = is_text.argsort(dim=1, stable=True)[:, -int(is_text.sum(dim=1).max()) :]
        attention_mask = is_text.gather(1, columns).long()
        token_inputs = {name: inputs[name] for name in ("input_ids", "token_type_ids") if inputs.get(name) is not None}
        if inputs["input_ids"].shape == is_text.shape:
            token_inputs = {name: value.gather(1, columns) * attention_mask for name, value in token_inputs.items()}
        return token_inputs | {"attention_mask": attention_mask}

    def combine_logits(self, logits: Tensor, contrast_logits: Tensor) -> Tensor:
        """Combine `logits` with the second pass's `contrast_logits`, both [..., vocabulary], in float32."""
        log_probs = logits.log_softmax(dim=-1, dtype=torch.float32)
        difference = log_probs - contrast_logits.log_softmax(dim=-1, dtype=torch.float32)
        if self.as_noise:
            difference = difference[..., _create_permutation(log_probs.shape[-1], log_probs.device)]
        min_log_prob = log_probs.amax(dim=-1, keepdim=True) + (math.log(self.cutoff) if self.cutoff else -math.inf)
        return (log_probs + self.strength * difference).masked_fill(log_probs < min_log_prob, -torch.inf)


@cache
def _create_permutation(size: int, device: torch.device) -> Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(0)).to(device)


def add_noise(pixel_values: Tensor, signal: float) -> Tensor:
    """Mix `pixel_values` with Gaussian noise, keeping the fraction `signal` of their variance.

    The seed is a hash of the pixels rounded to bfloat16, so an image gets the same noise in every cache mode.
    """
    rounded_pixels = pixel_values.to("cpu", torch.bfloat16).contiguous().view(torch.int16).numpy()
    generator = torch.Generator().manual_seed(int(hashlib.sha256(rounded_pixels.data).hexdigest()[:15], 16))
    noise = torch.randn(pixel_values.shape, generator=generator).to(pixel_values.device)
    noisy_pixels = signal**0.5 * pixel_values.float() + (1 - signal) ** 0.5 * noise
    if pixel_values.ndim == 5:  # [images, tiles, ...], where a tile of zeros is padding and must stay zero
        noisy_pixels *= pixel_values.any(dim=(2, 3, 4), keepdim=True)
    return noisy_pixels.to(pixel_values.dtype)


@dataclass(frozen=True, eq=False)
class HookConfig:
    """An intervention resolved for one model and one image. With only `tokens` it changes nothing, and is false."""

    tokens: Tokens
    bias: AttentionBias | None = None
    edits: tuple[Edit, ...] = ()
    contrast: ContrastiveDecoding | None = None

    def __bool__(self) -> bool:
        return bool(self.bias or self.edits or self.contrast)

    def compute_signature(self, layer_count: int, last_query: int) -> list[bytes]:
        """Return a digest for each of `layer_count` layers, of what acts on the query kinds up to `last_query`.

        A digest is empty if nothing does. Two passes over the same tokens can share all layers below the first
        where their digests differ.
        """
        contents = self.bias.compute_signature(last_query) if self.bias else [b""] * layer_count
        for edit in self.edits:
            if edit.first_query <= last_query and edit.site != HookPoint.LOGITS:
                for layer in edit.layers:
                    contents[layer] += str(id(self)).encode()  # functions cannot be compared
        return [hashlib.sha256(content).digest() if content else b"" for content in contents]
