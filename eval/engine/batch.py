"""The packed batch: rows of requests that share an image's KV cache, and tree attention over continuations.

A row holds the *prefix* (the prompt up to the end of the image), then the text that its requests have in common, and
then one *branch* per request, interleaved as they grow. The attention mask keeps the branches apart.
"""

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, Self

import numpy as np
import torch
from more_itertools import chunked, ilen, longest_common_prefix
from torch import Tensor

from eval.engine import kv_cache
from eval.engine.inputs import PreparedImage, PreparedRequest
from eval.engine.kv_cache import LayerCache, Signature
from eval.engine.sequence import EngineContext, SequenceState, compute_complement_log_prob
from eval.engine.stop_criteria import BranchPoint
from eval.hooks.bias import AttentionBias
from eval.hooks.context import ForwardContext, set_forward_context, stack_biases
from eval.hooks.points import HookConfig
from eval.hooks.tokens import PADDING, SHARED, Token, TokenTable, build_next_token, build_prompt_tokens

MAX_UNUSED_CACHE_FRACTION = 0.25  # of a cache's columns, before it is compacted
MAX_TREE_TOKENS = 2048  # in one pass, since each gives a whole row of logits


def group_requests_by_prefix(image: PreparedImage) -> list[list[PreparedRequest]]:
    """Group the requests of `image` that have equal prefixes and the same hook config."""
    groups: dict[tuple[bytes, int], list[PreparedRequest]] = {}
    for prepared in image.requests:
        groups.setdefault((get_prefix_ids(prepared), id(prepared.hook_config)), []).append(prepared)
    return list(groups.values())


def get_prefix_ids(prepared: PreparedRequest) -> bytes:
    """Return the token ids of the prefix of `prepared`, in hashable form."""
    return prepared.prompt.ids[: prepared.prompt.image_end].tobytes()


@dataclass(eq=False)
class Branch:
    """One sequence in a batch row."""

    sequence: SequenceState
    owner: int
    pending_tokens: list[Token]  # not yet run

    def __post_init__(self) -> None:
        self.last_token = self.pending_tokens[-1]

    def append_token(self, token_id: int) -> None:
        """Queue the reply token `token_id` for the next step."""
        self.last_token = build_next_token(self.last_token, token_id)
        self.pending_tokens = [self.last_token]


@dataclass(eq=False)
class BatchRow:
    """The branches that share one prefix and one hook config."""

    branches: list[Branch]
    pending_tokens: list[Token]  # shared text that has not been run yet
    hook_config: HookConfig
    position_offset: int  # mRoPE gives an image fewer positions than tokens

    @classmethod
    def from_sequences(cls, sequences: list[SequenceState], position_offset: int) -> Self:
        """Pack the text after the image of each of `sequences`, with positions shifted by `position_offset`."""
        prompts = [sequence.prepared.prompt for sequence in sequences]
        texts = [
            build_prompt_tokens(prompt.ids, prompt.slots, SHARED, slice(prompt.image_end, None)) for prompt in prompts
        ]
        # The last prompt token is never shared: it predicts a branch's reply.
        shared_length = ilen(longest_common_prefix([text[:-1] for text in texts])) if len(texts) > 1 else 0
        branches = [
            Branch(sequence, owner, [token._replace(owner=owner) for token in text[shared_length:]])
            for owner, (sequence, text) in enumerate(zip(sequences, texts, strict=True), start=1)
        ]
        return cls(branches, texts[0][:shared_length], sequences[0].prepared.hook_config, position_offset)

    @property
    def pending_token_count(self) -> int:
        """The number of tokens that have not been run yet."""
        return len(self.pending_tokens) + sum(len(branch.pending_tokens) for branch in self.branches)

    def pop_pending_tokens(self, max_tokens_per_branch: int | None) -> list[Token]:
        """Remove and return the pending tokens, at most `max_tokens_per_branch` from each branch.

        Each branch's last token comes at the end, where logits are computed.
        """
        leading_tokens, last_tokens = self.pending_tokens, []
        self.pending_tokens = []
        for branch in self.branches:
            tokens = branch.pending_tokens[:max_tokens_per_branch]
            branch.pending_tokens = branch.pending_tokens[len(tokens) :]
            leading_tokens += tokens[:-1]
            last_tokens.append(tokens[-1])
        return leading_tokens + last_tokens


@dataclass(eq=False)
class Batch:
    """Rows that advance together, and their KV cache."""

    rows: list[BatchRow]
    cache: Any
    keys: TokenTable  # one column for each column of the cache
    pixel_values: int = 0  # the number that were encoded for this batch
    layer_reuse: tuple[LayerCache, Hashable, Signature] | None = None  # applies to the first step only
    contrast_batch: Batch | None = None  # with contrastive decoding, the same rows on their second pass's prefixes
    _bias: AttentionBias | None = None  # kept while the rows stay the same

    @classmethod
    def from_batches(cls, batches: list[Self]) -> Self:
        """Concatenate the rows of `batches`, whose caches are consumed."""
        if len(batches) == 1:
            return batches[0]
        rows = [row for batch in batches for row in batch.rows]
        keys = TokenTable.from_rows([cells for batch in batches for cells in batch.keys.cells], pad_left=False)
        contrast_batches = [batch.contrast_batch for batch in batches if batch.contrast_batch]
        contrast_batch = Batch.from_batches(contrast_batches) if contrast_batches else None
        joined_cache = kv_cache.concatenate_caches([batch.cache for batch in batches])
        return cls(rows, joined_cache, keys, contrast_batch=contrast_batch)

    @property
    def request_count(self) -> int:
        """The number of unfinished branches."""
        return sum(len(row.branches) for row in self.rows)

    @property
    def pending_token_count(self) -> int:
        """The number of tokens that have not been run yet."""
        return sum(row.pending_token_count for row in self.rows)

    def fork_rows(self, row_indices: list[int]) -> Batch:
        """Return a batch with a copy of the cache of the rows `row_indices`, which may repeat."""
        return Batch(
            [self.rows[index] for index in row_indices],
            kv_cache.fork_cache(self.cache, row_indices),
            TokenTable(self.keys.cells[row_indices]),
            contrast_batch=self.contrast_batch and self.contrast_batch.fork_rows(row_indices),
        )

    def run_step(self, context: EngineContext) -> tuple[list[Branch], Tensor]:
        """Run pending tokens in `context`. Return the branches that need a token, and logits [branches, vocabulary]."""
        # A recurrent state would absorb padding, so there every row runs equally many tokens.
        max_tokens = min(row.pending_token_count for row in self.rows) if context.decoder.is_recurrent else None
        queries = TokenTable.from_rows([row.pop_pending_tokens(max_tokens) for row in self.rows])  # padded on the left
        logit_count = max(len(row.branches) for row in self.rows)
        logits, forward_context = self.forward(context, queries, logit_count)
        recorded_slices, logit_indices = forward_context.collect_recordings(), {}
        for row_index, row in enumerate(self.rows):
            for column, branch in enumerate(row.branches, start=logit_count - len(row.branches)):
                branch.sequence.recorded_slices += recorded_slices.get_request_slices(row_index, branch.owner)
                if not branch.pending_tokens:
                    logit_indices[branch] = row_index * logit_count + column
        return list(logit_indices), logits.flatten(0, 1)[list(logit_indices.values())]

    def forward(self, context: EngineContext, queries: TokenTable, logit_count: int) -> tuple[Tensor, ForwardContext]:
        """Run `queries` through `context.model`, and add them to the cache.

        Returns:
            The logits of the last `logit_count` queries, [rows, logit_count, vocabulary], and the pass's context.
        """
        model, decoder, hook_configs = context.model, context.decoder, [row.hook_config for row in self.rows]
        layer_count = len(decoder.layer_types)
        self.keys = self.keys.append_columns(queries)  # [rows, cached + queries]
        self._bias = self._bias or stack_biases(hook_configs, layer_count)
        forward_context = ForwardContext(hook_configs, queries, self.keys, layer_count, context.recorders, self._bias)
        get_window_mask = cache(lambda window: build_attention_mask(queries, self.keys, window, model.device))
        forward_context.get_attention_mask = lambda layer: get_window_mask(decoder.windows[layer])
        positions = queries["position"] + np.array([[row.position_offset] for row in self.rows])  # [rows, queries]
        with self._reuse_layers(), set_forward_context(forward_context):
            output = model(
                input_ids=torch.tensor(queries["id"], device=model.device),
                position_ids=torch.tensor(positions.clip(min=0), device=model.device),
                attention_mask=get_window_mask(None),
                cache=self.cache,
                use_cache=True,
                logits_to_keep=logit_count,
            )
        forward_context.check_hooks_ran()
        logits = output.logits[:, -logit_count:]
        if self.contrast_batch:
            contrast_logits, _ = self.contrast_batch.forward(replace(context, recorders=()), queries, logit_count)
            contrasts = [hook_config.contrast for hook_config in hook_configs if hook_config.contrast]
            row_logits = zip(contrasts, logits, contrast_logits, strict=True)
            logits = torch.stack([contrast.combine_logits(first, second) for contrast, first, second in row_logits])
        return logits, forward_context

    def _reuse_layers(self) -> AbstractContextManager[None]:
        if self.layer_reuse is None:
            return nullcontext()
        (layer_cache, prefix_key, signature), self.layer_reuse = self.layer_reuse, None
        return layer_cache.reuse_layers((prefix_key, self.keys.cells.tobytes()), signature, self.cache, len(self.rows))

    def drop_finished(self, finished_branches: set[Branch]) -> None:
        """Remove `finished_branches` and the rows that they leave empty, and compact the cache if it is sparse."""
        if self.contrast_batch:
            self.contrast_batch.drop_finished(finished_branches)
        for row, cells, owners in zip(self.rows, self.keys.cells, self.keys["owner"], strict=True):
            for branch in finished_branches.intersection(row.branches):
                row.branches.remove(branch)
                cells[owners == branch.owner] = Token()
        active_rows = [index for index, row in enumerate(self.rows) if row.branches]
        if len(active_rows) < len(self.rows):
            self.rows = [self.rows[index] for index in active_rows]
            self.keys, self._bias = TokenTable(self.keys.cells[active_rows]), None
            if active_rows:
                self.cache.reorder_cache(torch.tensor(active_rows))
        is_padding = self.keys["owner"] == PADDING  # [rows, columns]
        if active_rows and (unused_count := is_padding.sum(axis=1).min()) > MAX_UNUSED_CACHE_FRACTION * self.keys.width:
            columns = np.argsort(is_padding, axis=1, kind="stable")[:, :-unused_count]
            self.keys = TokenTable(np.take_along_axis(self.keys.cells, columns[..., None], axis=1))
            kv_cache.trim_cache(self.cache, torch.from_numpy(columns))


def build_attention_mask(queries: TokenTable, keys: TokenTable, window: int | None, device: torch.device) -> Tensor:
    """Return which `keys` each of `queries` attends to within a sliding `window`, on `device`.

    The shape is [rows, 1, queries, keys]. Padding attends to padding, so that no query is fully masked.
    """

    def get_query_field(name: str) -> Tensor:
        return torch.tensor(queries[name], device=device)[:, None, :, None]

    def get_key_field(name: str) -> Tensor:
        return torch.tensor(keys[name], device=device)[:, None, None, :]

    key_owner, distance = get_key_field("owner"), get_query_field("position") - get_key_field("position")
    visible = ((key_owner == SHARED) | (key_owner == get_query_field("owner"))) & (distance >= 0)
    if keys["node"].any():
        query_node = get_query_field("node")
        visible &= (get_key_field("node") <= query_node) & (query_node < get_key_field("node_end"))
    return visible if window is None else visible & (distance < window)


@dataclass(frozen=True)
class TokenTree:
    """A trie of continuations, which one pass can score. Node 0 is the root, and the others follow depth first."""

    paths: list[tuple[int, ...]]  # the tokens that lead to each node
    parents: list[int]
    ends: list[int]  # the first node after each node's descendants
    leaves: list[int]  # the node of each continuation

    @staticmethod
    @lru_cache(maxsize=32)
    def from_continuations(continuations: tuple[tuple[int, ...], ...]) -> TokenTree:
        """Build the trie of the token sequences `continuations`."""
        paths = sorted({tokens[:length] for tokens in continuations for length in range(len(tokens) + 1)})
        nodes = {path: node for node, path in enumerate(paths)}
        parents, ends = [nodes[path[:-1]] for path in paths], list(range(1, len(paths) + 1))
        for node in reversed(range(1, len(paths))):
            ends[parents[node]] = max(ends[parents[node]], ends[node])
        return TokenTree(paths, parents, ends, [nodes[tokens] for tokens in continuations])

    def build_tokens(self, root: Token) -> list[Token]:
        """Build one query token for each node, starting with `root`."""
        tokens = [root]
        for node in range(1, len(self.paths)):
            token = build_next_token(tokens[self.parents[node]], self.paths[node][-1])
            tokens.append(token._replace(node=node, node_end=self.ends[node]))
        return tokens


def score_branch_points(context: EngineContext, batch: Batch, branches: list[Branch]) -> None:
    """Add the alternatives' log-probabilities to the outputs of finished `branches`, from a copy of `batch`.

    Each pass runs as many trees as the token limit of `context` allows.
    """
    row_indices = {branch: index for index, row in enumerate(batch.rows) for branch in row.branches}
    branch_points = {branch: point for branch in branches if (point := branch.sequence.branch_point)}
    trees = {branch: TokenTree.from_continuations(point.continuations) for branch, point in branch_points.items()}
    max_node_count = max((len(tree.paths) for tree in trees.values()), default=1)
    for group in chunked(branch_points, max(1, min(MAX_TREE_TOKENS, context.limits.tokens) // max_node_count)):
        forked_batch = batch.fork_rows([row_indices[branch] for branch in group])
        for rewound_batch in filter(None, [forked_batch.contrast_batch, forked_batch]):
            roots = [
                _rewind_branch(rewound_batch.keys, row, branch, branch_points[branch])
                for row, branch in enumerate(group)
            ]
        queries = TokenTable.from_rows(
            [trees[branch].build_tokens(root) for branch, root in zip(group, roots, strict=True)]
        )
        logits, _ = forked_batch.forward(replace(context, recorders=()), queries, queries.width)
        for branch, node_logits in zip(group, logits, strict=True):
            sequence = branch.sequence
            excluded_tokens = context.stop_criteria.find_tokens_starting_with(branch_points[branch].not_followed_by)
            log_probs = _compute_leaf_log_probs(trees[branch], node_logits, excluded_tokens)
            assert sequence.output
            sequence.output, sequence.branch_point = replace(sequence.output, alternative_log_probs=log_probs), None


def _rewind_branch(keys: TokenTable, row: int, branch: Branch, branch_point: BranchPoint) -> Token:
    """Mask the branch's keys from the token before `branch_point` on, and return that token, which is run again."""
    position = len(branch.sequence.prepared.prompt.ids) - 1 + len(branch_point.reply_start)
    in_branch = keys["owner"][row] == branch.owner
    [root] = keys.cells[row, in_branch & (keys["position"][row] == position)].tolist()
    keys.cells[row, in_branch & (keys["position"][row] >= position)] = Token()
    return Token(*root)


def _compute_leaf_log_probs(tree: TokenTree, logits: Tensor, excluded_tokens: list[int]) -> list[float]:
    """Return the log-probability of each continuation, followed by a token that is not in `excluded_tokens`."""
    log_probs = logits[-len(tree.paths) :].log_softmax(dim=-1, dtype=torch.float32)  # [nodes, vocabulary]
    totals = np.append(np.float64(0), log_probs[tree.parents[1:], [path[-1] for path in tree.paths[1:]]].cpu().numpy())
    for node in range(1, len(totals)):
        totals[node] += totals[tree.parents[node]]
    if excluded_tokens:
        totals += compute_complement_log_prob(log_probs, excluded_tokens).cpu().numpy()
    return list(totals[tree.leaves].tolist())
