"""Attention kernels, and a bias that reweights fused attention without building the attention matrix.

Scaling weights by w and renormalising equals adding log w to the scores, so a scaling is a bias. Giving a set of
tokens an exact attention mass is an interpolation between attention over that set and attention over the rest.

Queries are [batch, heads, queries, head width]. Keys and values are [batch, key heads, keys, head width].
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from eval.hooks.tokens import NO_QUERIES, TokenTable
from eval.models.architectures import FIRST_IMAGE

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # query, key, value, mask → [batch, queries, heads, width]
MAX_MASK_ELEMENTS = 1 << 27  # in one call of a kernel, where the mask differs by head


@dataclass(frozen=True)
class AttentionBias:
    """Log-weights on attention, by slot. The heads dimension has size 1 if all heads are treated equally."""

    log_weights: Tensor  # [batch, layers, heads, slots]
    first_query: Tensor  # [batch, layers, heads]: an index into QUERIES, or NO_QUERIES
    target: Tensor  # [batch, layers, heads]: the attention mass of the tokens with a weight; 1 unless balancing

    @classmethod
    def create_identity(cls, layers: int, heads: int, slots: int) -> Self:
        """Create a one-row bias that changes nothing, for these numbers of `layers`, `heads` and `slots`."""
        shape = (1, layers, heads)
        return cls(torch.zeros(*shape, slots), torch.full(shape, NO_QUERIES), torch.ones(shape))

    @classmethod
    def stack_rows(cls, rows: list[Self], slot_count: int) -> Self:
        """Join the one-row biases `rows` into a batch, padded to `slot_count` slots."""
        head_count = max(row.target.shape[2] for row in rows)
        padded_weights = (pad(row.log_weights, (0, slot_count - row.log_weights.shape[-1])) for row in rows)
        return cls(
            torch.cat([log_weights.expand(-1, -1, head_count, -1) for log_weights in padded_weights]),
            torch.cat([row.first_query.expand(-1, -1, head_count) for row in rows]),
            torch.cat([row.target.expand(-1, -1, head_count) for row in rows]),
        )

    def to(self, device: torch.device) -> Self:
        """Return a copy on `device`."""
        return type(self)(self.log_weights.to(device), self.first_query.to(device), self.target.to(device))

    def compute_signature(self, last_query: int) -> list[bytes]:
        """Return each layer's content, or empty bytes if it acts on no query kind up to `last_query`."""
        layers = zip(self.log_weights[0].numpy(), self.first_query[0].numpy(), self.target[0].numpy(), strict=True)
        return [
            log_weights.tobytes() + first_query.tobytes() + target.tobytes() if first_query.min() <= last_query else b""
            for log_weights, first_query, target in layers
        ]


class BiasedAttention:
    """A batch's `bias` during one forward pass over `queries` and `keys`."""

    def __init__(self, bias: AttentionBias, queries: TokenTable, keys: TokenTable) -> None:
        self.bias = bias  # on the CPU, so that testing whether a layer is active never synchronizes the device
        self.key_slots, self.query_kinds = torch.tensor(keys["slot"]), torch.tensor(queries["kind"])
        self.is_active = (bias.first_query <= self.query_kinds.max()).any(dim=2).any(dim=0).tolist()  # by layer
        self.has_mass_target = (bias.target < 1).any(dim=2).any(dim=0).tolist()  # by layer
        self._device_copies: dict[torch.device, tuple[AttentionBias, Tensor, Tensor]] = {}

    def apply_kernel(
        self, kernel: Kernel, layer: int, query: Tensor, key: Tensor, value: Tensor, visible: Tensor
    ) -> Tensor:
        """Run `kernel` on `query`, `key` and `value` with the bias of `layer`.

        `query` holds the pass's last positions, and `visible` is the model's mask: [batch or 1, 1, queries, keys].
        """
        if (device := query.device) not in self._device_copies:
            self._device_copies[device] = self.bias.to(device), self.key_slots.to(device), self.query_kinds.to(device)
        bias, slots, kinds = self._device_copies[device]
        batch_size, head_count = bias.target[:, layer].shape
        slots = slots[:, None, -key.shape[2] :]  # [batch, 1, keys]; a sliding window's cache keeps only the last
        log_weights = bias.log_weights[:, layer].gather(2, slots.expand(-1, head_count, -1)).to(query.dtype)[:, :, None]
        is_weighted = log_weights > -torch.inf  # [batch, heads, 1, keys]
        # [batch, heads, queries]
        query_mask = kinds[:, None, -query.shape[2] :] >= bias.first_query[:, layer, :, None]

        def attend_block(query: Tensor, visible: Tensor, query_mask: Tensor) -> Tensor:
            sees_image = _has_visible_key(visible, (slots >= FIRST_IMAGE)[:, None])
            query_mask = query_mask[..., None] & sees_image & _has_visible_key(visible, is_weighted)
            output = kernel(query, key, value, _build_additive_mask(visible, query_mask, log_weights))
            if not self.has_mass_target[layer]:
                return output
            rest_log_weights = torch.zeros_like(log_weights).masked_fill(is_weighted, -torch.inf)
            rest_query_mask = query_mask & _has_visible_key(visible, ~is_weighted)
            rest_output = kernel(query, key, value, _build_additive_mask(visible, rest_query_mask, rest_log_weights))
            target = bias.target[:, layer, None, :, None]
            return torch.lerp(rest_output.float(), output.float(), target).to(output.dtype)

        if head_count == 1:
            return attend_block(query, visible, query_mask)
        block_size = max(1, MAX_MASK_ELEMENTS // (batch_size * head_count * key.shape[2]))
        blocks = (tensor.split(block_size, dim=2) for tensor in (query, visible, query_mask))
        return torch.cat(list(map(attend_block, *blocks, strict=True)), dim=1)


def _has_visible_key(visible: Tensor, key_mask: Tensor) -> Tensor:
    return (visible & key_mask).any(dim=-1, keepdim=True)


def _build_additive_mask(visible: Tensor, query_mask: Tensor, log_weights: Tensor) -> Tensor:
    return torch.where(visible, torch.where(query_mask, log_weights, 0.0), -torch.inf)


def compute_attention_scores(query: Tensor, key: Tensor, scale: float, softcap: float | None) -> Tensor:
    """Return `query` · `key` times `scale`, capped by `softcap`, in float32: [batch, heads, queries, keys]."""
    batch_size, head_count, query_count, width = query.shape
    scores = query.reshape(batch_size, key.shape[1], -1, width).float() @ key.float().transpose(2, 3)
    scores = scores.view(batch_size, head_count, query_count, -1).mul_(scale)
    return scores if softcap is None else softcap * torch.tanh(scores / softcap)


def compute_masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    """Return the softmax of `scores` under a boolean or additive `mask`."""
    masked_scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    # Padding has no visible key, and its NaN would spread through the next layer's values.
    return masked_scores.clamp_(min=torch.finfo(masked_scores.dtype).min).softmax(dim=-1)


def apply_attention_weights(weights: Tensor, value: Tensor) -> Tensor:
    """Sum `value` by `weights` of shape [batch, queries, heads, keys], giving [batch, queries, heads, head width]."""
    batch_size, query_count, head_count, key_count = weights.shape
    grouped_weights = weights.transpose(1, 2).reshape(batch_size, value.shape[1], -1, key_count).to(value.dtype)
    return (grouped_weights @ value).view(batch_size, head_count, query_count, -1).transpose(1, 2).contiguous()


def attend_with_folded_heads(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """Compute SDPA of `query`, `key`, `value`, `mask` and `scale`, with a group's heads folded into its queries.

    This avoids a copy of the keys for each head.
    """
    batch_size, head_count, query_count, width = query.shape
    group_count = key.shape[1]
    if mask.shape[1] == 1:
        mask = mask.repeat(1, 1, head_count // group_count, 1)  # [batch, 1, heads of a group × queries, keys]
    else:
        mask = mask.reshape(batch_size, group_count, -1, mask.shape[-1])
    folded_query = query.reshape(batch_size, group_count, -1, width)
    output = torch.nn.functional.scaled_dot_product_attention(folded_query, key, value, mask, scale=scale)
    return output.reshape(batch_size, head_count, query_count, -1).transpose(1, 2).contiguous()


def attend_with_grouped_heads(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """Compute SDPA of `query`, `key`, `value`, `mask` and `scale` with torch's grouped-query support.

    Given a mask, transformers copies the keys for each head. GPU kernels need that, and CPU kernels do not.
    """
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attn_mask=mask, scale=scale, enable_gqa=True
    )
    return output.transpose(1, 2).contiguous()


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Restrict SDPA to the flash, memory-efficient and math kernels.

    From the H100 on, torch prefers cuDNN's. It builds a plan for each new shape, of which a run has hundreds, and is
    reported to corrupt Qwen2.5's generation: https://github.com/pytorch/pytorch/issues/193893
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
