"""Reference implementations: a processor and `generate` loop, and reweighting on the full attention matrix."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from more_itertools import chunked
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from eval.data.images import decode_image
from eval.engine.types import Job, Request
from eval.models.chat import build_messages

WeightEdit = Callable[[int, Tensor], Tensor]  # maps a layer index and post-softmax weights to new weights


@contextmanager
def use_eager_attention(model: Any, edit: WeightEdit) -> Iterator[None]:
    """Apply `edit` to the attention weights in the text decoder of `model`. The vision encoder is unaffected."""

    def compute_attention(
        module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scaling: float, **_: Any
    ) -> Any:
        k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for part in (k, v))
        scores = q @ k.transpose(2, 3) * scaling
        weights = (scores if mask is None else scores + mask).softmax(dim=-1, dtype=torch.float32)
        weights = edit(module.layer_idx, weights).to(q.dtype)
        return (weights @ v).transpose(1, 2).contiguous(), weights

    AttentionInterface.register("edited_eager", compute_attention)
    AttentionMaskInterface.register("edited_eager", eager_mask)
    model.set_attn_implementation({"text_config": "edited_eager"})
    try:
        yield
    finally:
        model.set_attn_implementation({"text_config": "sdpa"})


def _build_weight_edit(step: Any, is_image: Tensor, layer_count: int) -> WeightEdit:
    selected_layers, [(_, (strength, _))] = step.select_layers(layer_count), step.parameters

    def edit_weights(layer: int, weights: Tensor) -> Tensor:
        if layer not in selected_layers:
            return weights
        image = torch.nn.functional.pad(is_image, (0, weights.shape[-1] - is_image.shape[-1]))[:, None, None]
        if step.name != "balance":
            weights = weights * torch.where(image, strength, 1.0)
            return weights / weights.sum(dim=-1, keepdim=True)
        image_mass, text_mass = ((weights * keys).sum(dim=-1, keepdim=True) for keys in (image, ~image))
        scale = torch.where(image, strength / image_mass, (1 - strength) / text_mass)
        return torch.where((image_mass > 0) & (text_mass > 0), weights * scale, weights)

    return edit_weights


def generate_reference_replies(
    model: Any, processor: Any, jobs: list[Job], batch_size: int, max_new_tokens: int, processor_args: dict[str, Any]
) -> dict[Request, str]:
    """Return the greedy replies of `model` to `jobs`, with `batch_size` rows for each `generate` call.

    `processor` is called with `processor_args`, and replies have at most `max_new_tokens` tokens. Only the first
    step of an intervention is applied, which must be amplify, suppress or balance.
    """
    replies: dict[Request, str] = {}
    for intervention in dict.fromkeys(request.intervention for request in jobs[0].requests):
        rows = [(job, request) for job in jobs for request in job.requests if request.intervention is intervention]
        for batch in chunked(rows, batch_size):
            conversations = [
                build_messages({"type": "image", "image": decode_image(job.image)}, request.question, None)
                for job, request in batch
            ]
            inputs = processor.apply_chat_template(
                conversations,
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
                processor_kwargs={"padding": True, "padding_side": "left", **processor_args},
            ).to(model.device, model.dtype)
            is_image = inputs["input_ids"] == model.config.image_token_id
            layer_count = model.config.text_config.num_hidden_layers
            edit = intervention and _build_weight_edit(intervention.steps[0], is_image, layer_count)
            with use_eager_attention(model, edit) if edit else nullcontext():
                output = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
            texts = processor.batch_decode(output[:, is_image.shape[1] :], skip_special_tokens=True)
            replies.update(zip((request for _, request in batch), texts, strict=True))
    return replies
