"""Recorders, which read the values at a hook point in each pass and gather them into one array per request."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from eval.hooks.points import NON_LAYER_HOOK_POINTS, PER_KEY_HOOK_POINTS, HookPoint
from eval.hooks.tokens import PADDING, SHARED, TokenInfo, TokenTable
from eval.metrics.summary import RECORDED_SHARES, SHARES_RECORDER
from eval.models.architectures import FIRST_IMAGE, QUESTION
from vlm_count.errors import UserError, create_unknown_name_error

POSITION_SELECTORS: dict[str, Callable[[TokenTable], np.ndarray]] = {
    "prompt": lambda tokens: tokens["step"] <= 0,
    "image": lambda tokens: tokens["slot"] >= FIRST_IMAGE,
    "question": lambda tokens: tokens["slot"] == QUESTION,
    "last": lambda tokens: tokens["step"] == 0,  # of the prompt
    "reply": lambda tokens: tokens["step"] >= 0,  # those that predict the reply's tokens
    "answer": lambda tokens: tokens["step"] >= 0,  # of which a run keeps the one that predicts the count
}
RESTRICTED_POSITIONS = {HookPoint.IMAGE_FEATURES: ["image"], HookPoint.LOGITS: ["last", "reply", "answer"]}


@dataclass(frozen=True)
class Recorder:
    """Records the values at one site as a float32 array for each request.

    The array has the shape [positions, layers, ...], without the first dimension for `mean`, "last" and "answer".

    Args:
        name: The array's name, which must be an identifier.
        site: "image_features", "layer_input", "attention_scores", "attention_weights", "head_output" or "logits".
        positions: "prompt", "image", "question", "last" (of the prompt), "reply", or "answer" (the position that
            predicts the count).
        reduce: Maps the tokens' properties and the values to what is stored. It must keep the first dimension, the
            positions. The two attention sites require it.
        mean: Whether to average over the positions.
        layers: The indices of the layers to record. None selects all.
        uses_mask: Whether `reduce` reads the object mask.
    """

    name: str
    site: str
    positions: str
    reduce: Callable[[TokenInfo, Tensor], Tensor] | None = None
    mean: bool = False
    layers: Sequence[int] | None = None
    uses_mask: bool = False

    def __post_init__(self) -> None:
        if self.site not in list(HookPoint):
            raise create_unknown_name_error("site", self.site, HookPoint)
        if self.positions not in POSITION_SELECTORS:
            raise create_unknown_name_error("positions", self.positions, POSITION_SELECTORS)
        if not self.name.isidentifier():
            raise UserError(f"A recorder's name must consist of letters, digits and underscores, got {self.name!r}.")
        if self.site in PER_KEY_HOOK_POINTS and self.reduce is None:
            raise UserError(
                f"A recorder of {self.site} must reduce the keys, whose columns depend on the batch. Give it a "
                "`reduce` function, such as a sum over the image's keys."
            )
        valid_positions = RESTRICTED_POSITIONS.get(HookPoint(self.site))
        if valid_positions and self.positions not in valid_positions:
            raise create_unknown_name_error(f"positions of {self.site}", self.positions, valid_positions)
        if self.mean and self.positions in ("reply", "answer"):
            raise UserError(
                f"mean=True cannot be used with positions={self.positions!r}: a mean over the reply would include "
                "its follow-up. Record each position instead."
            )
        object.__setattr__(self, "layers", None if self.layers is None else tuple(self.layers))

    @property
    def reads_prefix(self) -> bool:
        """Whether it records positions in the cached prefix."""
        return self.positions in ("prompt", "image")

    def select_layers(self, layer_count: int) -> Sequence[int]:
        """Validate and return the layers to record in a decoder of `layer_count` layers."""
        if self.site in NON_LAYER_HOOK_POINTS:
            valid_layers = range(1)
        else:
            valid_layers = range(layer_count + (self.site == HookPoint.LAYER_INPUT))
        if self.layers is None:
            return valid_layers
        if not (self.layers and set(self.layers) <= set(valid_layers)):
            raise UserError(
                f"The recorder {self.name} can read layers 0 to {valid_layers[-1]} of this model, "
                f"got layers={list(self.layers)}."
            )
        return self.layers


# Internal: it carries the fraction of attention rows that an edit changed, as if recorded in layer 0.
EDIT_RATE_RECORDER = Recorder("_share_changed", HookPoint.HEAD_OUTPUT, "prompt", mean=True, layers=[0])


def create_attention_mass_recorder(with_objects: bool) -> Recorder:
    """Create the recorder of `--record-attention`. Its object columns are NaN unless `with_objects`."""

    def sum_attention_mass(keys: TokenInfo, weights: Tensor) -> Tensor:
        weights = weights.mean(dim=1, keepdim=True)  # [positions, 1, keys]
        key_masks = {"image": keys.is_image, "question": keys.is_question}
        if with_objects:
            key_masks |= {"objects": keys.on_object, "objects_by_area": keys.is_image * keys.object_fraction}
        return torch.cat([(weights * key_masks.get(name, torch.nan)).sum(dim=2) for name in RECORDED_SHARES], dim=1)

    return Recorder(SHARES_RECORDER, HookPoint.ATTENTION_WEIGHTS, "answer", sum_attention_mass, uses_mask=with_objects)


@dataclass(frozen=True)
class RecordedSlice:
    """A recorder's values at some positions of one request."""

    recorder: Recorder
    values: np.ndarray  # [positions, layers, ...], or with `mean` their sum: [1, layers, ...]
    positions: np.ndarray


class Recording:
    """One recorder during one pass. Values stay on their device until the pass ends.

    `query_mask` is [batch, queries], and defaults to the recorder's positions among `queries`.
    """

    def __init__(
        self, recorder: Recorder, queries: TokenTable, layer_count: int, query_mask: np.ndarray | None = None
    ) -> None:
        self.recorder, self.layers = recorder, recorder.select_layers(layer_count)
        if query_mask is None:
            query_mask = POSITION_SELECTORS[recorder.positions](queries) & (queries["owner"] != PADDING)
        self.query_mask = query_mask
        self._positions = queries["position"][query_mask]
        row_owner_pairs = np.stack([np.nonzero(query_mask)[0], queries["owner"][query_mask]], axis=1)
        self._requests, self._request_indices = np.unique(row_owner_pairs, axis=0, return_inverse=True)
        self._values_by_layer: dict[int, Tensor] = {}

    def add_layer(self, layer: int, tokens: TokenInfo, values: Tensor) -> None:
        """Reduce and store the `values` of `layer`, whose positions `tokens` describes."""
        reduce = self.recorder.reduce
        reduced = (reduce(tokens, values.detach()) if reduce else values.detach()).float()
        if reduced.shape[:1] != values.shape[:1]:
            raise UserError(
                f"The `reduce` of {self.recorder.name} must keep the first dimension, the positions: it turned the "
                f"shape {tuple(values.shape)} into {tuple(reduced.shape)}."
            )
        if self.recorder.mean:
            sums = reduced.new_zeros(len(self._requests), *reduced.shape[1:])
            reduced = sums.index_add_(0, torch.tensor(self._request_indices, device=reduced.device), reduced)
        self._values_by_layer[layer] = reduced

    def split_by_request(self) -> dict[tuple[int, int], RecordedSlice]:
        """Return the values by batch row and owner. A layer that lacks the hook point holds NaN."""
        if not self._values_by_layer:
            raise UserError(
                f"This model's pass never reached the site and layers of the recorder {self.recorder.name} "
                f"(site={self.recorder.site}, layers={list(self.layers)}). Choose another site or other layers."
            )
        if len(shapes := {tuple(values.shape[1:]) for values in self._values_by_layer.values()}) > 1:
            raise UserError(
                f"The recorder {self.recorder.name} gets values whose shape differs by layer: {sorted(shapes)}. "
                "Set `layers` to layers of one shape, or pass a `reduce` that gives one shape."
            )
        nan_values = torch.full_like(next(iter(self._values_by_layer.values())), torch.nan)
        layer_values = [self._values_by_layer.get(layer, nan_values).to(nan_values.device) for layer in self.layers]
        values, slices = torch.stack(layer_values, dim=1).cpu().numpy(), {}
        for index, (row, owner) in enumerate(self._requests.tolist()):
            position_mask = self._request_indices == index
            request_values = values[[index] if self.recorder.mean else position_mask]
            slices[row, owner] = RecordedSlice(self.recorder, request_values, self._positions[position_mask])
        return slices


@dataclass(frozen=True)
class RecordedSlices:
    """The slices of one pass, by batch row and owner."""

    slices: dict[tuple[int, int], list[RecordedSlice]]

    @classmethod
    def from_recordings(cls, recordings: Sequence[Recording]) -> Self:
        """Group the values of `recordings` by batch row and owner."""
        slices = defaultdict(list)
        for recording in recordings:
            for row_and_owner, recorded_slice in recording.split_by_request().items():
                slices[row_and_owner].append(recorded_slice)
        return cls(dict(slices))

    def get_request_slices(self, row: int, owner: int = SHARED) -> list[RecordedSlice]:
        """Return the slices of `owner` in `row`, with those of the row's shared tokens."""
        return [recorded_slice for key in {SHARED, owner} for recorded_slice in self.slices.get((row, key), [])]


def gather_arrays(slices: Sequence[RecordedSlice], reply_length: int) -> dict[str, np.ndarray]:
    """Join a request's `slices` by recorder name. Positions past `reply_length`, a follow-up's, are dropped."""
    arrays = {}
    for recorder in {part.recorder.name: part.recorder for part in slices}.values():
        recorder_slices = [part for part in slices if part.recorder is recorder]
        values = np.concatenate([part.values for part in recorder_slices])
        positions = np.concatenate([part.positions for part in recorder_slices])
        if recorder.mean or recorder.positions == "last":
            arrays[recorder.name] = values.sum(axis=0) / len(positions)
        else:
            max_positions = reply_length if recorder.positions in ("reply", "answer") else None
            arrays[recorder.name] = values[np.argsort(positions)[:max_positions]]
    return arrays
