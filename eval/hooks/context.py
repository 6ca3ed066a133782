"""The context of one forward pass: its tokens, and the edits and recorders at each hook point."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eval.hooks.bias import AttentionBias, BiasedAttention
from eval.hooks.points import Edit, HookConfig, HookPoint
from eval.hooks.recorders import EDIT_RATE_RECORDER, RecordedSlices, Recorder, Recording
from eval.hooks.tokens import PADDING, Layer, TokenInfo, TokenTable
from eval.models.architectures import FIRST_IMAGE, REPLY
from vlm_count.errors import UserError


@dataclass(frozen=True)
class AttentionOutput:
    """One layer's attention, for an observer that needs whole tensors and their gradients."""

    layer: int
    weights: Callable[[int], Tensor]  # of the last n queries, with the intervention: [batch, n, heads, keys]
    value: Tensor  # [batch, key heads, keys, head width]
    output: Tensor  # [batch, queries, heads, head width]


@dataclass(frozen=True)
class QuerySelection:
    """A subset of a pass's queries."""

    hook_configs: Sequence[HookConfig]
    queries: TokenTable
    keys: TokenTable
    query_mask: np.ndarray  # [batch, queries]
    may_read_mask: bool = True
    _token_infos: dict[object, TokenInfo] = field(default_factory=dict, init=False)  # a cache, which `replace` resets

    @property
    def span(self) -> int:
        """The number of trailing columns that contain all selected queries."""
        return self.queries.width - int(self.query_mask.any(axis=0).argmax())

    def get_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """Return indices that reduce values of shape [batch, trailing queries, ...] to [positions, ...]."""
        rows, columns = np.nonzero(self.query_mask)
        return rows, columns - self.queries.width

    def get_token_info(self, device: torch.device, key_count: int | None = None) -> TokenInfo:
        """Describe the selected queries on `device`, or with `key_count`, that many trailing keys for each."""
        if (device, key_count) not in self._token_infos:
            self._token_infos[device, key_count] = self._build_token_info(device, key_count)
        return self._token_infos[device, key_count]

    def _build_token_info(self, device: torch.device, key_count: int | None) -> TokenInfo:
        rows, columns = self.get_indices()
        unique_rows, row_indices = np.unique(rows, return_inverse=True)
        table = self.queries if key_count is None else self.keys.take_last(key_count)
        index = (rows, columns) if key_count is None else (rows, None)

        def is_flagged(layer: int) -> Tensor:
            flags, bit = table.get_layer_flags(layer)
            return torch.tensor(flags[index] & bit > 0, device=device)

        return TokenInfo(
            [self.hook_configs[row].tokens for row in unique_rows],
            torch.tensor(row_indices if key_count is None else row_indices[:, None, None], device=device),
            torch.tensor(table["slot"][index], device=device),
            torch.tensor(table["position"][index], device=device),
            is_flagged,
            self.may_read_mask,
        )


class ForwardContext:
    """The state that the installed hooks read and write during one forward pass.

    Args:
        hook_configs: One for each batch row.
        queries: The tokens that the pass runs.
        keys: The cached tokens, followed by `queries`.
        layer_count: The number of decoder layers.
        recorders: The recorders to run.
        bias: The result of `stack_biases`, if the caller has kept it from the previous step.
    """

    def __init__(
        self,
        hook_configs: Sequence[HookConfig],
        queries: TokenTable,
        keys: TokenTable,
        layer_count: int,
        recorders: Sequence[Recorder] = (),
        bias: AttentionBias | None = None,
    ) -> None:
        self.layer_count = layer_count
        self.get_attention_mask: Callable[[int], Tensor] | None = None  # by layer, in place of the model's mask
        self.observer: Callable[[AttentionOutput], None] | None = None
        self.stop_at_layer: int | None = None
        self.attention_call_count = 0
        self.final_states: Tensor | None = None  # the input of the output layer
        bias = bias or stack_biases(hook_configs, layer_count)
        self.biased_attention = BiasedAttention(bias, queries, keys) if bias else None
        all_queries = QuerySelection(hook_configs, queries, keys, queries["owner"] != PADDING)
        self._edits = {
            edit: selection
            for edit in dict.fromkeys(edit for hook_config in hook_configs for edit in hook_config.edits)
            if (selection := _select_edit_queries(edit, all_queries)).query_mask.any()
        }
        self._unapplied_edits = set(self._edits)
        self._edit_rates: dict[Edit, Tensor] = {}  # for each position, averaged over the edit's layers and heads
        self._counted_layers: set[tuple[Edit, int]] = set()
        self._recordings = {
            recording: replace(all_queries, query_mask=recording.query_mask)
            for recorder in recorders
            if (recording := Recording(recorder, queries, layer_count)).query_mask.any()
        }

    def get_edits(self, site: HookPoint, layer: int) -> list[tuple[Edit, QuerySelection]]:
        """Return the edits at `site` in `layer`, each with its queries."""
        return [
            (edit, selection) for edit, selection in self._edits.items() if edit.site == site and layer in edit.layers
        ]

    def get_recordings(self, site: HookPoint, layer: int) -> list[tuple[Recording, QuerySelection]]:
        """Return the recordings at `site` in `layer`, each with its queries."""
        return [
            (recording, selection)
            for recording, selection in self._recordings.items()
            if recording.recorder.site == site and layer in recording.layers
        ]

    def run_hooks(self, site: HookPoint, layer: int, values: Tensor) -> Tensor:
        """Edit and then record the `values` at `site` in `layer`, of shape [batch, trailing queries, ...]."""
        for edit, selection in self.get_edits(site, layer):
            if edit.sets_flags:
                self._set_flags(edit, layer, selection, values)
                continue
            index, values, tokens = selection.get_indices(), values.clone(), selection.get_token_info(values.device)
            if site == HookPoint.LOGITS and self.final_states is not None:
                tokens = replace(tokens, final_states=self.final_states[index].to(values.device))
            values[index] = self.apply_edit(edit, layer, tokens, values[index])
        for recording, selection in self.get_recordings(site, layer):
            recording.add_layer(layer, selection.get_token_info(values.device), values[selection.get_indices()])
        return values

    def apply_edit(self, edit: Edit, layer: int, tokens: TokenInfo, values: Tensor) -> Tensor:
        """Return the `values` of `tokens` in `layer`, with `edit` applied to its heads."""
        self._unapplied_edits.discard(edit)
        edited = edit.change(Layer(layer, self.layer_count), tokens, values.clone()).to(values.dtype)
        heads = slice(None) if edit.heads is None else list(edit.heads)
        # A recorder of attention weights applies the edit a second time.
        if edit.counts_changes and (edit, layer) not in self._counted_layers:
            self._counted_layers.add((edit, layer))
            rate = (edited[:, heads] != values[:, heads]).any(dim=-1).float().mean(dim=1) / len(edit.layers)
            self._edit_rates[edit] = rate + self._edit_rates.get(edit, rate * 0).to(rate.device)
        if edit.heads is None:
            return edited
        return values.index_copy(1, torch.tensor(edit.heads, device=values.device), edited[:, heads])

    def _set_flags(self, edit: Edit, layer: int, selection: QuerySelection, values: Tensor) -> None:
        self._unapplied_edits.discard(edit)
        index, tokens = selection.get_indices(), selection.get_token_info(values.device)
        is_flagged = edit.change(Layer(layer, self.layer_count), tokens, values[index])
        flags, bit = selection.keys.get_layer_flags(layer)
        flags[index] |= is_flagged.cpu().numpy() * bit

    def collect_recordings(self) -> RecordedSlices:
        """Return the recorded values and edit rates of the finished pass."""
        recordings = list(self._recordings)
        for edit, rates in self._edit_rates.items():
            selection = self._edits[edit]
            recording = Recording(EDIT_RATE_RECORDER, selection.queries, self.layer_count, selection.query_mask)
            recording.add_layer(0, selection.get_token_info(rates.device), rates)
            recordings.append(recording)
        return RecordedSlices.from_recordings(recordings)

    def check_hooks_ran(self) -> None:
        """Raise `UserError` if the pass bypassed a hook, since the run would be a baseline under another name."""
        if not self.attention_call_count:
            raise UserError(
                "This model's decoder does not use transformers' attention interface, so its attention cannot be "
                "changed or recorded."
            )
        if self._unapplied_edits and self.stop_at_layer is None:
            raise UserError(
                f"This model's pass never reached the site {next(iter(self._unapplied_edits)).site}, so the edit "
                "would change nothing. Choose another site or other layers."
            )


def stack_biases(hook_configs: Sequence[HookConfig], layer_count: int) -> AttentionBias | None:
    """Stack the biases of `hook_configs` for a decoder of `layer_count` layers. Return None if none has a bias."""
    if not any(hook_config.bias for hook_config in hook_configs):
        return None
    identity = AttentionBias.create_identity(layer_count, 1, 1)
    slot_count = max(len(hook_config.tokens) for hook_config in hook_configs)
    return AttentionBias.stack_rows([hook_config.bias or identity for hook_config in hook_configs], slot_count)


def _select_edit_queries(edit: Edit, all_queries: QuerySelection) -> QuerySelection:
    queries = all_queries.queries
    row_has_edit = np.array([[edit in hook_config.edits] for hook_config in all_queries.hook_configs])
    query_mask = all_queries.query_mask & row_has_edit & (queries["kind"] >= edit.first_query)
    if edit.only_prompt:
        query_mask &= queries["slot"] != REPLY
    if edit.site == HookPoint.IMAGE_FEATURES:
        query_mask &= queries["slot"] >= FIRST_IMAGE
    if edit.site == HookPoint.LOGITS:  # the other positions' logits are never computed
        query_mask &= queries["step"] >= 0
    return replace(all_queries, query_mask=query_mask, may_read_mask=edit.uses_mask)


@dataclass
class ContextHolder:
    """Holds the current forward context, which is replaced at each step of `model.generate`."""

    current: ForwardContext | None = None


_CONTEXT_HOLDER: ContextVar[ContextHolder | None] = ContextVar("context_holder", default=None)
_HOOKS_DISABLED: ContextVar[bool] = ContextVar("hooks_disabled", default=False)


def get_forward_context() -> ForwardContext | None:
    """Return the context of the running pass, if there is one."""
    holder = _CONTEXT_HOLDER.get()
    return holder.current if holder else None


@contextmanager
def set_forward_context(forward_context: ForwardContext | None) -> Iterator[ContextHolder]:
    """Make `forward_context` current, and yield its holder."""
    reset_token = _CONTEXT_HOLDER.set(holder := ContextHolder(forward_context))
    try:
        yield holder
    finally:
        _CONTEXT_HOLDER.reset(reset_token)


def are_hooks_disabled() -> bool:
    """Return whether the caller is inside `disable_hooks`."""
    return _HOOKS_DISABLED.get()


@contextmanager
def disable_hooks() -> Iterator[None]:
    """Run the model with no intervention and no gradients, also from inside a call that has an intervention."""
    reset_token = _HOOKS_DISABLED.set(True)
    try:
        with set_forward_context(None), torch.no_grad():
            yield
    finally:
        _HOOKS_DISABLED.reset(reset_token)


def to_keyword_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Merge the `args` and `kwargs` of a model call, whose only positional argument can be the input ids."""
    return {"input_ids": args[0], **kwargs} if args else dict(kwargs)


def compute_first_token_states(model: Any, token: int) -> Tensor:
    """Return the input of each layer of `model` for a prompt's first `token`: [layers, width]."""
    input_ids = torch.tensor([[token]], device=model.device)
    with disable_hooks():
        states = model.get_decoder()(input_ids=input_ids, use_cache=False, output_hidden_states=True).hidden_states
    return torch.stack([state[0, 0].float().cpu() for state in states[:-1]])
