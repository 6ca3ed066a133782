"""KV cache operations: fork, trim and concatenate, and reuse of lower layers between passes."""

import copy
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from more_itertools import ilen, longest_common_prefix
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache

from eval.compat import DummyLayer, DynamicLayer
from eval.hooks.generate import override_method
from eval.models.architectures import DecoderSpec

Signature = tuple[bytes, ...]  # for each layer, a digest of the hooks that act on it; empty if none do


def create_cache(config: Any) -> Any:
    """Create an empty cache for a model with this `config`, which never drops a key."""
    cache = DynamicCache(config=config)
    # Sliding layers drop keys by column, but a packed column is not a position. The masks apply the window.
    cache.layers = [DynamicLayer() if getattr(layer, "is_sliding", False) else layer for layer in cache.layers]
    return cache


def fork_cache(cache: Any, row_indices: list[int]) -> Any:
    """Return a new cache with the rows `row_indices` of `cache`, which may repeat."""
    forked_cache = copy.copy(cache)
    forked_cache.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in forked_cache.layers:  # recurrent layers keep their states in dicts
        vars(layer).update({name: dict(value) for name, value in vars(layer).items() if isinstance(value, dict)})
    forked_cache.reorder_cache(torch.tensor(row_indices))
    return forked_cache


def trim_cache(cache: Any, columns: Tensor) -> None:
    """Keep in each row of `cache` only its `columns`, of shape [rows, kept columns]."""
    for layer in cache.layers:
        if isinstance(layer, DynamicLayer):
            index = columns.to(layer.keys.device)[:, None, :, None]
            layer.keys, layer.values = (tensor.take_along_dim(index, dim=2) for tensor in (layer.keys, layer.values))


def concatenate_caches(caches: list[Any]) -> Any:
    """Join the rows of `caches`, padded on the right. They are consumed layer by layer, to save memory."""
    for layers in zip(*(cache.layers for cache in caches), strict=True):
        if isinstance(layers[0], DynamicLayer):
            keys = _concatenate_padded([layer.keys for layer in layers])
            values = _concatenate_padded([layer.values for layer in layers])
            for layer in layers[1:]:
                layer.reset()
            layers[0].keys, layers[0].values = keys, values
        elif not isinstance(layers[0], DummyLayer):  # which holds no state
            for name in ("conv_states", "recurrent_states"):
                states = [getattr(layer, name) for layer in layers]
                for key in [key for key, state in states[0].items() if state is not None]:
                    states[0][key] = torch.cat([layer_states[key] for layer_states in states])
    return caches[0]


def _concatenate_padded(tensors: list[Tensor]) -> Tensor:
    width = max(tensor.shape[2] for tensor in tensors)
    return torch.cat(
        [tensor if tensor.shape[2] == width else pad(tensor, (0, 0, 0, width - tensor.shape[2])) for tensor in tensors]
    )


def _count_reusable_layers(first: Signature, second: Signature) -> int:
    """The last layer is never reused, since the pass must produce an output."""
    return ilen(longest_common_prefix([first[:-1], second[:-1]]))


class LayerCache:
    """Lets passes of `model` over the same tokens skip the layers below the first where their `signatures` differ.

    Only the previous pass is kept. In sorted order, it has the longest common prefix with the next one.
    """

    def __init__(self, model: Any, signatures: Sequence[Signature]) -> None:
        self.layers = model.get_decoder().layers
        # A skipped layer would not pass its keys and values to the layers that share them.
        max_start = min(DecoderSpec.from_config(model.config).kv_producer_layers, default=len(self.layers))
        self.start_layers = {min(_count_reusable_layers(*pair), max_start) for pair in pairwise(signatures)} - {0}
        self._input_key: Hashable = None
        self._signature: Signature = ()
        self._layer_inputs: dict[int, Tensor] = {}  # of each of `start_layers`: [batch, tokens, width]
        self._placeholder_output: Any = None  # the first layer's, which skipped layers return
        self._cache: Any = None

    @contextmanager
    def reuse_layers(self, input_key: Hashable, signature: Signature, cache: Any, row_count: int) -> Iterator[None]:
        """Wrap one pass with this `signature`, which fills `cache` for `row_count` rows.

        `input_key` must be equal exactly for passes with equal inputs.
        """
        reusable_count = _count_reusable_layers(signature, self._signature) if input_key == self._input_key else 0
        start = max((index for index in self._layer_inputs if index <= reusable_count), default=0)
        self._layer_inputs = {index: states for index, states in self._layer_inputs.items() if index <= start}
        with ExitStack() as hooks:
            for layer in self.layers[:start]:
                hooks.enter_context(override_method(layer, "forward", lambda *_, **__: self._placeholder_output))
            for index in self.start_layers - set(range(start)):
                hook = partial(self._restore_input if index == start else self._save_input, index)
                hooks.enter_context(self.layers[index].register_forward_pre_hook(hook, prepend=True))
            if not start:
                hooks.enter_context(self.layers[0].register_forward_hook(self._save_output))
            yield
        if start:
            cache.layers[:start] = self._cache.layers[:start]
        self._input_key, self._signature, self._cache = input_key, signature, fork_cache(cache, list(range(row_count)))

    def _save_input(self, index: int, layer: Any, args: tuple[Any, ...]) -> None:
        self._layer_inputs[index] = args[0].clone()

    def _restore_input(self, index: int, layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return self._layer_inputs[index].clone(), *args[1:]

    def _save_output(self, layer: Any, args: Any, output: Any) -> None:
        self._placeholder_output = output
