"""Prefix caching: run each image's prefix once, and fork its KV cache into the rows of batches."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, Self

import torch
from more_itertools import chunked

from eval.compat import prepare_position_ids
from eval.engine import kv_cache
from eval.engine.batch import Batch, BatchRow, get_prefix_ids, group_requests_by_prefix
from eval.engine.inputs import PreparedImage, PreparedRequest, chunk_images
from eval.engine.kv_cache import LayerCache, Signature
from eval.engine.sequence import EngineContext, create_sequence
from eval.engine.vision import EncodedImages, move_to_device
from eval.hooks.attention import StopForward
from eval.hooks.context import ForwardContext, set_forward_context
from eval.hooks.points import ContrastiveDecoding, HookConfig
from eval.hooks.recorders import RecordedSlices
from eval.hooks.tokens import IN_IMAGE, IN_REPLY, TokenTable, build_prompt_tokens
from eval.models.architectures import FAMILIES, FIRST_IMAGE
from eval.models.processor import Prompt
from vlm_count.errors import UserError

LayerReuseScope = Callable[[Any], AbstractContextManager[None]]  # wraps the pass that fills the given cache
MIN_SHARED_PASS_FRACTION = 1 / 16  # of a full pass; below that, joining passes gains more than skipping layers


@dataclass(frozen=True)
class PrefillResult:
    """The result of running the prefixes of a chunk of images, with one row for each image."""

    cache: Any
    keys: TokenTable
    position_offsets: list[int]  # the position id of a text token, minus its index
    recorded_slices: RecordedSlices

    def fork_batch(self, rows: list[BatchRow], image_indices: list[int]) -> Batch:
        """Create a batch of `rows`, each on a copy of the prefix that `image_indices` gives for it."""
        return Batch(rows, kv_cache.fork_cache(self.cache, image_indices), TokenTable(self.keys.cells[image_indices]))


def run_prefixes(
    context: EngineContext,
    images: list[PreparedImage],
    requests: list[PreparedRequest],
    encoded_images: EncodedImages | None,
    reuse_layers: LayerReuseScope | None = None,
) -> PrefillResult:
    """Run equal prefixes in one pass.

    Args:
        context: The model and the recorders.
        images: A chunk of images.
        requests: One request for each image, which gives its prompt and hook config.
        encoded_images: The vision tower's output, or None for prompts without image tokens.
        reuse_layers: Skips the layers that the previous pass has already computed.
    """
    model, layer_count = context.model, len(context.decoder.layer_types)
    prompt, end = requests[0].prompt, requests[0].prompt.image_end
    if not 0 < end < len(prompt.ids):
        raise UserError("The prompt has no text after its image, so questions cannot share it. Try --share image.")
    # Computed as in `generate`. Passing them keeps Qwen from using offsets left over from another image.
    position_ids = [
        prepare_position_ids(model, prepared.prompt.inputs | image.vision)
        for image, prepared in zip(images, requests, strict=True)
    ]
    inputs = {
        name: torch.cat([prepared.prompt.inputs[name][:, :end] for prepared in requests]) for name in prompt.inputs
    }
    inputs["position_ids"] = torch.cat([ids[..., :end] for ids in position_ids], dim=-2)  # [..., images, end]
    token_row = TokenTable.from_rows([build_prompt_tokens(prompt.ids, prompt.slots, span=slice(end))])
    tokens = TokenTable(token_row.cells.repeat(len(images), axis=0))
    hook_configs = [prepared.hook_config for prepared in requests]
    forward_context = ForwardContext(hook_configs, tokens, tokens, layer_count, context.recorders)
    if not any(recorder.reads_prefix for recorder in context.recorders):
        # Only the cache is read, not the output. An edit may still flag tokens in the layers that cache nothing.
        has_edits = any(hook_config.edits for hook_config in hook_configs)
        forward_context.stop_at_layer = layer_count - 1 if has_edits else context.decoder.last_caching_layer
    cache = kv_cache.create_cache(model.config)
    inputs = move_to_device(inputs, model) | (encoded_images.build_model_inputs() if encoded_images else {})
    with (
        reuse_layers(cache) if reuse_layers else nullcontext(),
        set_forward_context(forward_context),
        suppress(StopForward),
    ):
        model(**inputs, cache=cache, use_cache=True, logits_to_keep=1)
    forward_context.check_hooks_ran()
    position_offsets = [int(ids[..., end].flatten()[-1]) - end for ids in position_ids]
    return PrefillResult(cache, tokens, position_offsets, forward_context.collect_recordings())


def _run_contrast_prefixes(
    context: EngineContext, images: list[PreparedImage], requests: list[PreparedRequest], contrast: ContrastiveDecoding
) -> PrefillResult:
    """Run the prefixes of the second pass of `contrast`, with no hooks."""
    context = replace(context, recorders=())
    requests = [replace(prepared, hook_config=HookConfig(prepared.hook_config.tokens)) for prepared in requests]
    if not contrast.removes_image:
        noisy_images = [replace(image, vision=contrast.add_pixel_noise(image.vision)) for image in images]
        encoded_images = EncodedImages(context.model, noisy_images, context.feature_cache)
        return run_prefixes(context, noisy_images, requests, encoded_images)
    text_requests = [replace(prepared, prompt=_build_text_prompt(prepared.prompt)) for prepared in requests]
    prefixes = run_prefixes(context, [replace(image, vision={}) for image in images], text_requests, None)
    # Both passes run the same query tokens, so these keys are renumbered to end where the image did.
    removed_count = requests[0].hook_config.tokens.image_tokens
    prefixes.keys["position"][:] += removed_count
    return replace(prefixes, position_offsets=[offset - removed_count for offset in prefixes.position_offsets])


def _build_text_prompt(prompt: Prompt) -> Prompt:
    is_text = prompt.slots < FIRST_IMAGE
    inputs = ContrastiveDecoding.remove_image_tokens(prompt.inputs, torch.from_numpy(is_text)[None])
    return Prompt(inputs, prompt.ids[is_text], prompt.slots[is_text], int(is_text[: prompt.image_end].sum()))


@dataclass(frozen=True)
class Variant:
    """The requests of one intervention on a chunk of images."""

    requests: list[list[PreparedRequest]]  # for each image
    prefix_key: bytes  # equal for variants with equal prefix tokens
    prefix_signature: Signature  # of what acts on the prefix
    signature: Signature  # of what acts on any token

    @classmethod
    def from_requests(cls, requests: list[list[PreparedRequest]], context: EngineContext) -> Self:
        """Compute the key and signatures of each image's `requests`, for the decoder and recorders of `context`."""
        hook_configs, layer_count = [group[0].hook_config for group in requests], len(context.decoder.layer_types)

        def compute_signature(last_query: int) -> Signature:
            image_signatures = [hook_config.compute_signature(layer_count, last_query) for hook_config in hook_configs]
            return tuple(b",".join(layer) if any(layer) else b"" for layer in zip(*image_signatures, strict=True))

        prefix_key = get_prefix_ids(requests[0][0])
        if any(recorder.reads_prefix and recorder.uses_mask for recorder in context.recorders):
            prefix_key += str([id(hook_config.tokens) for hook_config in hook_configs]).encode()
        return cls(requests, prefix_key, compute_signature(IN_IMAGE), compute_signature(IN_REPLY))

    @property
    def prefix(self) -> tuple[bytes, Signature]:
        """Equal for variants that can share one prefix cache."""
        return self.prefix_key, self.prefix_signature

    @property
    def first_requests(self) -> list[PreparedRequest]:
        """One request for each image."""
        return [group[0] for group in self.requests]


def prefill_batches(context: EngineContext, images: Iterable[PreparedImage]) -> Iterator[Batch]:
    """Run the prefixes of `images`, and yield batches that are ready for their first step.

    A batch has at most half the request limit of `context`, so that one always fits beside a half-finished one.
    """
    limits = context.limits
    max_requests = max(1, limits.requests // 2)

    def get_batch_key(image: PreparedImage) -> object:  # images with equal keys need no padding
        groups = group_requests_by_prefix(image)
        return image.vision_shapes, [(get_prefix_ids(group[0]), group[0].hook_config.contrast) for group in groups]

    def is_within_limits(chunk: list[PreparedImage]) -> bool:
        group = group_requests_by_prefix(chunk[0])[0]
        return len(chunk) <= min(
            limits.pixel_values // chunk[0].vision_size,
            limits.tokens // max(1, group[0].prompt.image_end),
            max_requests // len(group),
        )

    for chunk in chunk_images(images, get_batch_key, is_within_limits):
        pixel_values = sum(image.vision_size for image in chunk)
        for batch in _prefill_chunk(context, chunk, max_requests):
            batch.pixel_values, pixel_values = pixel_values, 0
            yield batch


def _prefill_chunk(context: EngineContext, images: list[PreparedImage], max_requests: int) -> Iterator[Batch]:
    variants = [
        Variant.from_requests(list(groups), context)
        for groups in zip(*map(group_requests_by_prefix, images), strict=True)
    ]
    variants.sort(key=lambda variant: (variant.prefix, variant.signature))
    encoded_images = EncodedImages(context.model, images, context.feature_cache)
    prefix_layers = text_layers = None  # if a recorder reads the layers that would be skipped
    if not any(recorder.reads_prefix for recorder in context.recorders):
        distinct_prefixes = dict.fromkeys(variant.prefix for variant in variants)
        prefix_layers = _create_layer_cache(context, [signature for _, signature in distinct_prefixes])
    if all(recorder.site == "logits" or recorder.positions == "image" for recorder in context.recorders):
        text_layers = _create_layer_cache(context, [variant.signature for variant in variants])
    contrast_prefixes: dict[tuple[bytes, float | None], PrefillResult] = {}

    def get_contrast_prefixes(variant: Variant, contrast: ContrastiveDecoding) -> PrefillResult:
        if (key := (variant.prefix_key, contrast.signal)) not in contrast_prefixes:
            contrast_prefixes[key] = _run_contrast_prefixes(context, images, variant.first_requests, contrast)
        return contrast_prefixes[key]

    for (prefix_key, signature), variant_group in groupby(variants, lambda variant: variant.prefix):
        prefix_variants = list(variant_group)
        reuse_layers = None
        if prefix_layers:
            reuse_layers = partial(prefix_layers.reuse_layers, prefix_key, signature, row_count=len(images))
        prefixes = run_prefixes(context, images, prefix_variants[0].first_requests, encoded_images, reuse_layers)
        for variant in prefix_variants:
            for batch, image_indices in _fork_batches(context, variant, prefixes, max_requests):
                if contrast := variant.first_requests[0].hook_config.contrast:
                    batch.contrast_batch = _fork_contrast_batch(
                        batch, get_contrast_prefixes(variant, contrast), image_indices
                    )
                if text_layers and batch.pending_token_count >= MIN_SHARED_PASS_FRACTION * context.limits.tokens:
                    batch.layer_reuse = text_layers, (variant.prefix_key, *image_indices), variant.signature
                yield batch


def _create_layer_cache(context: EngineContext, signatures: list[Signature]) -> LayerCache | None:
    """Return None outside the tested families, where a layer may read state that a skipped layer sets."""
    layer_cache = LayerCache(context.model, signatures) if context.model.config.model_type in FAMILIES else None
    return layer_cache if layer_cache and layer_cache.start_layers else None


def _fork_batches(
    context: EngineContext, variant: Variant, prefixes: PrefillResult, max_requests: int
) -> Iterator[tuple[Batch, list[int]]]:
    """Yield each batch, with the image index of each of its rows."""
    max_branches = 1 if context.decoder.is_recurrent else max_requests  # a recurrent state holds only one sequence
    image_index_by_row = {}
    for image_index, requests in enumerate(variant.requests):
        sequences = [create_sequence(prepared, context.stop_criteria) for prepared in requests]
        for sequence in sequences:
            sequence.recorded_slices += prefixes.recorded_slices.get_request_slices(image_index)
        for row_sequences in chunked(sequences, max_branches):
            row = BatchRow.from_sequences(row_sequences, prefixes.position_offsets[image_index])
            image_index_by_row[row] = image_index
    for rows in _chunk_rows(list(image_index_by_row), max_requests, context.limits.tokens):
        image_indices = [image_index_by_row[row] for row in rows]
        yield prefixes.fork_batch(rows, image_indices), image_indices


def _fork_contrast_batch(batch: Batch, prefixes: PrefillResult, image_indices: list[int]) -> Batch:
    rows = [
        BatchRow(list(row.branches), [], HookConfig(row.hook_config.tokens), prefixes.position_offsets[image_index])
        for row, image_index in zip(batch.rows, image_indices, strict=True)
    ]
    return prefixes.fork_batch(rows, image_indices)


def _chunk_rows(rows: list[BatchRow], max_requests: int, max_tokens: int) -> Iterator[list[BatchRow]]:
    chunk: list[BatchRow] = []
    request_count = token_count = 0
    for row in rows:
        request_count, token_count = request_count + len(row.branches), token_count + row.pending_token_count
        if chunk and (request_count > max_requests or token_count > max_tokens):
            yield chunk
            chunk, request_count, token_count = [], len(row.branches), row.pending_token_count
        chunk.append(row)
    yield chunk
