"""Token metadata: the views that operations and recorders get, and the table that describes a forward pass.

A *slot* is a token's role: one for each kind of text, and one for each image token. A bias weights slots and not
positions, so neither batching nor later tokens can change a weight.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from eval.models.architectures import FIRST_IMAGE, IMAGE_SUFFIX, OTHER, QUESTION, REPLY, find_image_end
from eval.models.geometry import View, compute_mask_coverage
from vlm_count.errors import UserError

QUERIES = ("all", "text", "reply")  # the positions that an intervention can act on; each set contains the next
IN_IMAGE, IN_TEXT, IN_REPLY, NO_QUERIES = range(len(QUERIES) + 1)
FLAG_BITS_PER_FIELD = 63
PADDING, SHARED = -1, 0  # values of `Token.owner`; the requests of a batch row are numbered from 1


@dataclass(frozen=True)
class Layer:
    """A decoder layer, as an operation sees it."""

    index: int
    count: int

    @property
    def depth(self) -> float:
        """0 at the first layer, 1 at the last."""
        return self.index / max(1, self.count - 1)


@dataclass(frozen=True)
class Tokens:
    """The tokens of one image's prompts. Each tensor property is 1-D, with an entry for each slot."""

    image_tokens: int
    seed: int = 0  # equal for equal pixels
    mask: np.ndarray | None = None
    views: Callable[[], list[View]] = list
    swapped: bool = False  # whether the image and the question exchange roles
    knows_question: bool = True
    first_token_states: torch.Tensor | None = None  # the input of each layer, if a step needs it: [layers, width]
    accessed_inputs: set[str] = field(default_factory=set)  # which of "mask" and "question" an operation has accessed

    def __len__(self) -> int:
        return FIRST_IMAGE + self.image_tokens

    @property
    def is_image(self) -> torch.Tensor:
        """Whether the token belongs to the image."""
        return self._select_question_slots() if self.swapped else self._slots >= FIRST_IMAGE

    @property
    def is_question(self) -> torch.Tensor:
        """Whether the token belongs to the question."""
        return self._slots >= FIRST_IMAGE if self.swapped else self._select_question_slots()

    @property
    def is_reply(self) -> torch.Tensor:
        """Whether the token belongs to the reply."""
        return self._slots == REPLY

    @property
    def cover(self) -> torch.Tensor:
        """The fraction of the token's pixels that lie on objects; 0 for text."""
        return self._mask_coverage[0].clone()

    @property
    def on_object(self) -> torch.Tensor:
        """Whether the token lies on an object."""
        return self._mask_coverage[1].clone()

    @cached_property
    def with_roles_swapped(self) -> Self:
        """A copy in which the image and the question exchange roles."""
        return replace(self, swapped=True)

    @cached_property
    def with_mask_rotated(self) -> Self:
        """A copy whose mask is rotated by 180°."""
        return replace(self, mask=None if self.mask is None else self.mask[::-1, ::-1])

    def generator(self) -> torch.Generator:
        """Return a random number generator whose seed depends only on the image."""
        return torch.Generator().manual_seed(self.seed)

    @cached_property
    def _slots(self) -> torch.Tensor:
        return torch.arange(len(self))

    def _select_question_slots(self) -> torch.Tensor:
        self.accessed_inputs.add("question")
        if not self.knows_question:
            raise UserError("This operation reads the question's tokens, so it needs the processor, and questions.")
        return self._slots == QUESTION

    @cached_property
    def _mask_coverage(self) -> tuple[torch.Tensor, torch.Tensor]:
        self.accessed_inputs.add("mask")
        if self.mask is None:
            raise UserError(
                "This reweighting needs a mask of the objects, and there is none. Give a mask image, "
                "or choose a reweighting that reads no mask."
            )
        cover, on_object = (
            torch.from_numpy(np.pad(values, (FIRST_IMAGE, 0)))
            for values in compute_mask_coverage(self.views(), self.mask)
        )
        return cover.float(), on_object


@dataclass(frozen=True)
class TokenInfo:
    """The properties of `Tokens` for the values at a hook point, on their device.

    Each has the shape [positions], or [positions, 1, keys] at the per-key hook points, where it describes the keys.
    """

    row_tokens: Sequence[Tokens]
    batch_row: torch.Tensor  # an index into `row_tokens`, broadcastable to `slot`
    slot: torch.Tensor
    index: torch.Tensor  # the position in the token's sequence
    is_flagged: Callable[[int], torch.Tensor]  # whether an edit has flagged the token in the given layer
    may_read_mask: bool = True
    final_states: torch.Tensor | None = None  # at the logits, the input of the output layer: [positions, width]

    @cached_property
    def is_image(self) -> torch.Tensor:
        """Whether the token belongs to the image."""
        return self._gather_slots(lambda tokens: tokens.is_image)

    @cached_property
    def is_question(self) -> torch.Tensor:
        """Whether the token belongs to the question."""
        return self._gather_slots(lambda tokens: tokens.is_question)

    @cached_property
    def is_reply(self) -> torch.Tensor:
        """Whether the token belongs to the reply."""
        return self.slot == REPLY

    @cached_property
    def cover(self) -> torch.Tensor:
        """The fraction of the token's pixels that lie on objects; 0 for text."""
        return self._gather_mask_slots(lambda tokens: tokens.cover)

    @cached_property
    def on_object(self) -> torch.Tensor:
        """Whether the token lies on an object."""
        return self._gather_mask_slots(lambda tokens: tokens.on_object)

    @cached_property
    def object_fraction(self) -> torch.Tensor:
        """The fraction of the image's tokens that lie on objects."""
        return self._gather_mask_slots(lambda tokens: tokens.on_object[FIRST_IMAGE:].float().mean().expand(len(tokens)))

    @cached_property
    def with_roles_swapped(self) -> Self:
        """A copy in which the image and the question exchange roles."""
        return replace(self, row_tokens=[tokens.with_roles_swapped for tokens in self.row_tokens])

    @cached_property
    def with_mask_rotated(self) -> Self:
        """A copy whose masks are rotated by 180°."""
        return replace(self, row_tokens=[tokens.with_mask_rotated for tokens in self.row_tokens])

    def _gather_mask_slots(self, get_slot_values: Callable[[Tokens], torch.Tensor]) -> torch.Tensor:
        if not self.may_read_mask:  # or the run would not be flagged as using the ground truth
            raise UserError("An operation that reads the mask must declare it: @acts_on(site, uses_mask=True).")
        return self._gather_slots(get_slot_values)

    def _gather_slots(self, get_slot_values: Callable[[Tokens], torch.Tensor]) -> torch.Tensor:
        table = pad_sequence([get_slot_values(tokens) for tokens in self.row_tokens], batch_first=True)
        return table.to(self.slot.device)[self.batch_row, self.slot]


class Token(NamedTuple):
    """One token of a forward pass. The defaults describe padding."""

    id: int = 0
    owner: int = PADDING
    position: int = 0  # in its sequence, which differs from its column where sequences are packed
    slot: int = OTHER
    kind: int = IN_IMAGE  # the narrowest set of QUERIES that contains it
    step: int = -1  # the decoding step that reads its logits: 0 for the last given token, and -1 for none
    # In a tree of continuations, numbered depth first, a key is visible to the queries from `node` up to `node_end`.
    node: int = 0
    node_end: int = 1 << 30
    # A bit for each layer in which an edit has flagged the token. Stored here, they move with the key in the cache.
    low_flags: int = 0
    high_flags: int = 0


def build_prompt_tokens(
    ids: np.ndarray, slots: np.ndarray, owner: int = SHARED, span: slice = slice(None)
) -> list[Token]:
    """Build the tokens in `span` of a prompt with these `ids` and `slots`, for `owner`. It may end in reply tokens."""
    positions = np.arange(len(ids))
    kinds = np.where(positions >= find_image_end(slots), IN_TEXT, IN_IMAGE)
    kinds[np.count_nonzero(slots != REPLY) - 1 :] = IN_REPLY  # from the position that predicts the reply's first token
    steps = np.where(positions == len(ids) - 1, 0, -1)
    slots = np.where(slots == IMAGE_SUFFIX, OTHER, slots)
    columns = (column[span].tolist() for column in (ids, positions, slots, kinds, steps))
    return [
        Token(token_id, owner, position, slot, kind, step)
        for token_id, position, slot, kind, step in zip(*columns, strict=True)
    ]


def build_next_token(previous: Token, token_id: int) -> Token:
    """Build the reply token `token_id` that follows `previous`."""
    return Token(token_id, previous.owner, previous.position + 1, REPLY, IN_REPLY, previous.step + 1)


@dataclass(frozen=True)
class TokenTable:
    """The tokens of a batch, as one integer array."""

    cells: np.ndarray  # [batch, tokens, fields of Token]

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[Token] | np.ndarray], pad_left: bool = True) -> Self:
        """Pad `rows` to equal length, on the left if `pad_left` and otherwise on the right."""
        cells = np.tile(Token(), (len(rows), max(map(len, rows)), 1))
        for padded_row, row in zip(cells, rows, strict=True):
            padded_row[slice(-len(row), None) if pad_left else slice(len(row))] = row
        return cls(cells)

    def __getitem__(self, field_name: str) -> np.ndarray:
        """Return a view of the field `field_name` of `Token`: [batch, tokens]."""
        return self.cells[..., Token._fields.index(field_name)]

    @property
    def width(self) -> int:
        """The number of columns."""
        return self.cells.shape[1]

    def get_layer_flags(self, layer: int) -> tuple[np.ndarray, int]:
        """Return a view of the field that holds the flags of `layer`, and the mask of their bit."""
        field_index, bit_index = divmod(layer, FLAG_BITS_PER_FIELD)
        return self[("low_flags", "high_flags")[field_index]], 1 << bit_index

    def append_columns(self, other: Self) -> Self:
        """Return a table with the columns of `other` after these."""
        return type(self)(np.concatenate([self.cells, other.cells], axis=1))

    def take_last(self, column_count: int) -> Self:
        """Return a view of the last `column_count` columns."""
        return type(self)(self.cells[:, -column_count:])
