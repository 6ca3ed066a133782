"""Attention and relevance maps over the image tokens, and their agreement with the objects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.stats import hypergeom
from torch import Tensor

from eval.engine import LocalEngine, PreparedImage
from eval.hooks.context import AttentionOutput
from eval.models.architectures import FIRST_IMAGE, QUESTION


@dataclass(frozen=True)
class Attribution:
    """Maps over the image tokens. Layers without attention hold NaN."""

    attention: np.ndarray  # of the answer position: [layers, heads, tokens]
    question_attention: np.ndarray  # averaged over the selected heads: [layers, question tokens, tokens]
    relevance: np.ndarray  # [tokens]


def compute_attribution(
    engine: LocalEngine,
    image: PreparedImage,
    reply_tokens: Sequence[int],
    count_start: int,
    heads: list[int],
    lpv_layers: int | None,
) -> Attribution:
    """Run one pass over a prompt and its reply: forward for attention, and backward for relevance.

    Args:
        engine: The engine of the model.
        image: The preprocessed image, with one request.
        reply_tokens: The reply, up to and including the count's last token.
        count_start: The index of the count's first token in `reply_tokens`.
        heads: The heads over which the question's attention is averaged.
        lpv_layers: The number of final layers through which relevance is propagated, or None for all.
    """
    prompt, layer_count = image.requests[0].prompt, len(engine.decoder.layer_types)
    length, answer_index = len(prompt.ids) + len(reply_tokens) - 1, len(prompt.ids) - 1 + count_start
    image_indices = np.flatnonzero(prompt.slots >= FIRST_IMAGE)
    question_indices = np.flatnonzero(prompt.slots == QUESTION)
    attention = np.full((layer_count, engine.decoder.heads, len(image_indices)), np.nan, np.float32)
    question_attention = np.full((layer_count, len(question_indices), len(image_indices)), np.nan, np.float32)
    relevance = torch.zeros(length)
    relevance[answer_index] = 1

    def observe_attention(output: AttentionOutput) -> Callable[[Tensor], None] | None:
        start = min([answer_index, *question_indices])
        weights = output.weights(length - start)[0][..., image_indices.tolist()].cpu().numpy()
        attention[output.layer] = weights[answer_index - start]
        question_attention[output.layer] = weights[question_indices - start][:, heads].mean(axis=1)
        if output.layer < layer_count - (lpv_layers or layer_count):
            return None
        # Gradients arrive from the last layer to the first, which is the order of the product.
        return lambda gradient: _propagate_relevance(relevance, output.weights(length), output.value.detach(), gradient)

    count_tokens = torch.tensor(reply_tokens[count_start:])
    with engine.forward_with_grad(image, observe_attention, len(count_tokens), reply_tokens[:-1]) as logits:
        logits.float().log_softmax(dim=-1).gather(1, count_tokens[:, None].to(logits.device)).sum().backward()
    return Attribution(attention, question_attention, relevance.numpy()[image_indices])


def _propagate_relevance(relevance: Tensor, weights: Tensor, value: Tensor, output_gradient: Tensor) -> None:
    """Set relevance ← relevance · rownormalise(I + mean over heads of ReLU(G ⊙ A)), where A is `weights`.

    As output = A V, the gradient G with respect to A is `output_gradient` · Vᵀ.
    """
    head_count = weights.shape[2]
    mixing = torch.zeros_like(weights[0, :, 0])
    for head in range(head_count):
        gradient = output_gradient[0, :, head].float() @ value[0, head * value.shape[1] // head_count].float().T
        mixing += (gradient * weights[0, :, head]).relu() / head_count
    scaled = relevance.to(mixing.device) / (1 + mixing.sum(dim=1))
    relevance.copy_(scaled + scaled @ mixing)


@dataclass(frozen=True)
class Agreement:
    """How well a map matches the objects, and the values expected by chance. The fields are keys of summary.json."""

    mass_on_objects: float
    mass_by_chance: float
    iou: float
    iou_by_chance: float


def compute_agreement(values: np.ndarray, on_object: np.ndarray | None) -> Agreement | None:
    """Compare the map `values` with the token mask `on_object`, or return None if either is empty.

    The IoU is between the k tokens on objects and the k tokens with the highest values.
    """
    if on_object is None or not on_object.any() or not values.sum() > 0:
        return None
    token_count, k = len(values), int(on_object.sum())
    overlap = on_object[np.argsort(-values, kind="stable")[:k]].sum()
    overlaps = np.arange(k + 1)
    return Agreement(
        mass_on_objects=float(values[on_object].sum() / values.sum()),
        mass_by_chance=k / token_count,
        iou=float(overlap / (2 * k - overlap)),
        iou_by_chance=float(hypergeom.pmf(overlaps, token_count, k, k) @ (overlaps / (2 * k - overlaps))),
    )
