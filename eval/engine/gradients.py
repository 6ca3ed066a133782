"""Differentiable forward passes: over a whole prompt or job, and over the tokens that follow a cached prefix."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from eval.engine import kv_cache
from eval.engine.batch import Batch, BatchRow, TokenTree, group_requests_by_prefix
from eval.engine.cpu_kernels import enable_fast_kernels
from eval.engine.inputs import PreparedImage, PreparedRequest
from eval.engine.prefill import run_prefixes
from eval.engine.sequence import EngineContext, create_sequence
from eval.engine.vision import EncodedImages, move_to_device
from eval.hooks.attention import install_hooks
from eval.hooks.context import AttentionOutput, ForwardContext, set_forward_context
from eval.hooks.points import HookConfig
from eval.hooks.tokens import Token, Tokens, TokenTable, build_prompt_tokens
from eval.models.architectures import QUESTION
from vlm_count.errors import UserError

GradientHook = Callable[[Tensor], None]
AttentionObserver = Callable[[AttentionOutput], GradientHook | None]


@contextmanager
def freeze_parameters(model: Any) -> Iterator[None]:
    """Enable gradients, except for the parameters of `model`, and restore their `requires_grad` flags on exit."""
    trainable_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.requires_grad_(False)
    try:
        with torch.enable_grad():
            yield
    finally:
        for parameter in trainable_parameters:
            parameter.requires_grad_(True)


@contextmanager
def forward_prompt_with_grad(
    context: EngineContext,
    image: PreparedImage,
    observer: AttentionObserver,
    position_count: int,
    reply_prefix: Sequence[int],
) -> Iterator[Tensor]:
    """Implement `LocalEngine.forward_with_grad` for `image`, `observer`, `position_count` and `reply_prefix`.

    The graph starts at the text embeddings of `context.model`, so the vision tower gets no gradients.
    """
    model, [prepared] = context.model, image.requests
    prompt = prepared.prompt.with_reply_prefix(reply_prefix, model.config) if reply_prefix else prepared.prompt
    tokens = TokenTable.from_rows([build_prompt_tokens(prompt.ids, prompt.slots)])
    forward_context = ForwardContext([prepared.hook_config], tokens, tokens, len(context.decoder.layer_types))
    gradient_hooks = ExitStack()

    def observe_attention(attention: AttentionOutput) -> None:
        if hook := observer(attention):
            gradient_hooks.enter_context(attention.output.register_hook(hook))

    forward_context.observer = observe_attention
    vision_inputs = image.vision
    if context.feature_cache:
        with enable_fast_kernels(model):  # as in every other pass that fills the cache
            vision_inputs = EncodedImages(model, [image], context.feature_cache).build_model_inputs()
    inputs = move_to_device(prompt.inputs | vision_inputs, model)
    with (
        gradient_hooks,  # a hook that refers to the graph makes a cycle that the garbage collector cannot see
        install_hooks(model),
        set_forward_context(forward_context),
        freeze_parameters(model),
        model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.requires_grad_().clone()),
    ):
        yield model(**inputs, use_cache=False, logits_to_keep=position_count).logits[0, -position_count:]


@dataclass(frozen=True)
class CachedPrefix:
    """The KV cache of an image's packed questions, up to the first position that an intervention can change.

    All fields are plain CPU data, so a prefix can be stored on disk.
    """

    layers: dict[int, tuple[Tensor, Tensor]]  # keys and values by layer index; KV-sharing layers have no entry
    keys: Tensor  # the cached tokens: [1, keys, fields of Token]
    queries: Tensor  # the prompt tokens that are not cached: [queries, fields of Token]
    position_offset: int  # mRoPE gives an image fewer positions than tokens
    image_tokens: int
    questions: list[str]

    @property
    def key_count(self) -> int:
        """The number of cached tokens."""
        return self.keys.shape[1]

    def count_queries(self, trees: Mapping[str, TokenTree]) -> int:
        """Return the number of tokens that a pass runs, given the reply `trees` by question."""
        # The root of a tree is the last prompt token, which is already among the queries.
        return len(self.queries) + sum(len(trees[question].paths) - 1 for question in self.questions)


def compute_cached_prefixes(context: EngineContext, image: PreparedImage, first_query_kind: int) -> list[CachedPrefix]:
    """Run the tokens of `image` whose kind is below `first_query_kind` through `context.model`, and cache them."""
    for prepared in image.requests:
        if QUESTION not in prepared.prompt.slots:
            raise UserError(f"The tokens of the question {prepared.question!r} cannot be found in its prompt.")
    encoded_images = EncodedImages(context.model, [image], context.feature_cache)
    return [
        _compute_cached_prefix(context, image, requests, encoded_images, first_query_kind)
        for requests in group_requests_by_prefix(image)
    ]


def _start_batch(
    context: EngineContext, image: PreparedImage, requests: list[PreparedRequest], encoded_images: EncodedImages
) -> tuple[Batch, list[Token]]:
    """Run the prefix that `requests` share. Return its one-row batch, and the prompt tokens that follow the prefix."""
    prefixes = run_prefixes(context, [image], requests[:1], encoded_images)
    sequences = [create_sequence(prepared, context.stop_criteria) for prepared in requests]
    row = BatchRow.from_sequences(sequences, prefixes.position_offsets[0])
    return Batch([row], prefixes.cache, prefixes.keys), row.pop_pending_tokens(None)


def _compute_cached_prefix(
    context: EngineContext,
    image: PreparedImage,
    requests: list[PreparedRequest],
    encoded_images: EncodedImages,
    first_query_kind: int,
) -> CachedPrefix:
    batch, text_tokens = _start_batch(context, image, requests, encoded_images)
    if cached_tokens := [token for token in text_tokens if token.kind < first_query_kind]:
        batch.forward(context, TokenTable.from_rows([cached_tokens]), 1)
    return CachedPrefix(
        layers={
            index: (layer.keys.cpu(), layer.values.cpu())
            for index, layer in enumerate(batch.cache.layers)
            if layer.keys is not None
        },
        keys=torch.from_numpy(batch.keys.cells),
        queries=torch.tensor([token for token in text_tokens if token.kind >= first_query_kind]),
        position_offset=batch.rows[0].position_offset,
        image_tokens=image.image_info.token_count,
        questions=[prepared.question for prepared in requests],
    )


def forward_cached_prefixes(
    context: EngineContext,
    prefixes: Sequence[CachedPrefix],
    trees: Sequence[Mapping[str, TokenTree]],
    create_hook_config: Callable[[Tokens], HookConfig],
) -> list[tuple[Tensor, Tensor]]:
    """Implement `LocalEngine.forward_prefixes` for `prefixes`, `trees` and `create_hook_config` in `context`."""
    ordered_trees = [
        [tree_by_question[question] for question in prefix.questions]
        for prefix, tree_by_question in zip(prefixes, trees, strict=True)
    ]
    rows = [BatchRow([], [], create_hook_config(Tokens(p.image_tokens)), p.position_offset) for p in prefixes]
    batch = Batch(
        rows,
        kv_cache.concatenate_caches([_restore_cache(context.model, prefix) for prefix in prefixes]),
        TokenTable.from_rows([prefix.keys[0].numpy() for prefix in prefixes], pad_left=False),
    )
    prompt_tokens = [[Token(*fields) for fields in prefix.queries.tolist()] for prefix in prefixes]
    return _forward_trees(context, batch, prompt_tokens, ordered_trees)


def forward_job(
    context: EngineContext, image: PreparedImage, trees: Mapping[str, TokenTree]
) -> list[tuple[Tensor, Tensor]]:
    """Implement `LocalEngine.forward_job` for `image` and `trees` in `context`."""
    encoded_images = EncodedImages(context.model, [image], context.feature_cache)
    outputs: dict[str, tuple[Tensor, Tensor]] = {}
    for requests in group_requests_by_prefix(image):
        batch, text_tokens = _start_batch(context, image, requests, encoded_images)
        questions = [prepared.question for prepared in requests]
        row_outputs = _forward_trees(context, batch, [text_tokens], [[trees[question] for question in questions]])
        outputs.update(zip(questions, row_outputs, strict=True))
    return [outputs[prepared.question] for prepared in image.requests]


def _forward_trees(
    context: EngineContext, batch: Batch, prompt_tokens: list[list[Token]], ordered_trees: list[list[TokenTree]]
) -> list[tuple[Tensor, Tensor]]:
    """Run each row's remaining `prompt_tokens` and its `ordered_trees`. Return each tree's logits and final states."""
    queries = TokenTable.from_rows(list(map(_build_queries, prompt_tokens, ordered_trees, strict=True)))
    is_tree_node = queries["step"] >= 0  # [rows, queries]
    logit_count = int(is_tree_node.sum(axis=1).max())
    logits, forward_context = batch.forward(context, queries, logit_count)
    assert forward_context.final_states is not None
    node_mask = torch.from_numpy(is_tree_node[:, -logit_count:])
    node_counts = [len(tree.paths) for row_trees in ordered_trees for tree in row_trees]
    node_logits, node_states = (
        values[node_mask].float().to(logits.device).split(node_counts)
        for values in (logits, forward_context.final_states)
    )
    return list(zip(node_logits, node_states, strict=True))


def _restore_cache(model: Any, prefix: CachedPrefix) -> Any:
    cache = kv_cache.create_cache(model.config)
    for index, (keys, values) in prefix.layers.items():
        layer = model.get_decoder().layers[index]
        device = next((weight.device for weight in layer.parameters() if not weight.is_meta), model.device)
        cache.update(keys.to(device), values.to(device), index)
    return cache


def _build_queries(queries: list[Token], trees: list[TokenTree]) -> list[Token]:
    """Return the uncached prompt tokens `queries`, and then each question's tree, rooted at its last prompt token."""
    roots = [token for token in queries if token.step == 0]  # in the order of the questions
    tree_tokens = [token for root, tree in zip(roots, trees, strict=True) for token in tree.build_tokens(root)]
    return [token for token in queries if token.step < 0] + tree_tokens
