"""Stop criteria for replies, and conversion between a reply's text and its tokens."""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

from eval.config import DEFAULT_MAX_NEW_TOKENS, DEFAULT_MAX_THINKING_TOKENS
from eval.engine.inputs import PreparedRequest
from eval.engine.types import RequestOutput
from eval.models.processor import get_eos_ids
from eval.scoring.markup import THOUGHT_CLOSES, THOUGHT_OPENS, find_thinking_delimiters, is_markup, is_mid_thought

PROMPT_SUFFIX_TOKENS = 8  # searched for a thinking tag, which a template puts at the very end of the prompt
ANCHOR_TEXT = "x"  # precedes a continuation while it is tokenized, since some tokenizers prepend a space to a text


@dataclass(frozen=True)
class BranchPoint:
    """A position in a reply, and the alternative continuations to score there."""

    reply_start: tuple[int, ...]  # the tokens before the position
    continuations: tuple[tuple[int, ...], ...]
    not_followed_by: str = ""  # as for `Alternatives`


class StopCriteria:
    """Decides when a reply ends, and tokenizes and decodes reply text.

    Args:
        model: The model, whose generation config lists end-of-sequence tokens.
        tokenizer: The model's tokenizer.
        max_new_tokens: The token budget of every reply. None selects the defaults, which allow more for thinking.
        turn_end_id: The token with which the chat template ends a turn, if there is one.
    """

    def __init__(self, model: Any, tokenizer: Any, max_new_tokens: int | None, turn_end_id: int | None = None) -> None:
        self.tokenizer = tokenizer
        self.budget = max_new_tokens or DEFAULT_MAX_NEW_TOKENS
        self.thinking_budget = max_new_tokens or DEFAULT_MAX_THINKING_TOKENS
        self.end_ids = get_eos_ids(model.generation_config) | get_eos_ids(tokenizer)
        if turn_end_id is not None:
            self.end_ids.add(turn_end_id)
        self._hidden_tokens = {
            token_id: token.content
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special and not is_markup(token.content)
        }
        self._thinking_delimiters = find_thinking_delimiters(tokenizer)

    def is_thinking_prompt(self, prepared: PreparedRequest) -> bool:
        """Return whether the prompt of `prepared` ends inside a thought."""
        return is_mid_thought(self.decode_tokens(prepared.prompt.ids[-PROMPT_SUFFIX_TOKENS:].tolist()))

    def finalize_output(self, prepared: PreparedRequest, tokens: list[int]) -> RequestOutput | None:
        """Return the output for `prepared` if `tokens` end the reply or exhaust its budget, and otherwise None."""
        has_ended = tokens[-1] in self.end_ids
        is_exhausted = len(tokens) >= self.thinking_budget or (
            len(tokens) == self.budget and not self._has_thought(prepared, tokens)
        )
        if not (has_ended or is_exhausted):
            return None
        reply_tokens = tokens[:-1] if has_ended else tokens
        text = self.decode_tokens(reply_tokens)
        if has_ended and self.is_thinking_prompt(prepared) and not THOUGHT_CLOSES.search(text):
            text = f"<think>{text}"  # the template's tag is not stored, and the thought would be parsed as the answer
        return RequestOutput(prepared.request, text, not has_ended, reply_tokens, self.get_token_ends(reply_tokens))

    def _has_thought(self, prepared: PreparedRequest, tokens: list[int]) -> bool:
        return self.is_thinking_prompt(prepared) or THOUGHT_OPENS.search(self.decode_tokens(tokens)) is not None

    def encode_text(self, text: str) -> list[int]:
        """Tokenize `text` without special tokens."""
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def decode_tokens(self, tokens: list[int]) -> str:
        """Decode `tokens` to text with standard thinking tags, and without special tokens other than markup."""
        text = self._thinking_delimiters.with_standard_tags(self.tokenizer.decode(tokens))
        hidden_texts = {self._hidden_tokens[token] for token in tokens if token in self._hidden_tokens}
        if not hidden_texts:
            return text
        pattern = "|".join(map(re.escape, sorted(hidden_texts, key=len, reverse=True)))
        return reduce(_join_segments, re.split(pattern, text))

    def get_token_ends(self, tokens: Sequence[int]) -> Sequence[int]:
        """Return the length of the decoded text after each of `tokens`, as a lazy sequence."""
        return _TokenEnds(tokens, self.decode_tokens)

    def create_branch_point(self, tokens: Sequence[int], character_index: int, texts: tuple[str, ...]) -> BranchPoint:
        """Return the branch point at which each of `texts` replaces the reply `tokens` from `character_index` on.

        If the token at that index starts earlier, as with a leading space, each continuation repeats that text.
        """
        reply_start = tuple(tokens[: bisect_right(self.get_token_ends(tokens), character_index)])
        leading_text = self.decode_tokens(list(tokens))[len(self.decode_tokens(list(reply_start))) : character_index]
        return BranchPoint(reply_start, self.tokenize_continuations(leading_text, texts))

    def tokenize_continuations(self, leading_text: str, texts: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
        """Tokenize `leading_text` followed by each of `texts`, as the model would in the middle of a reply."""
        return _tokenize_continuations(self.tokenizer, leading_text, texts)

    def find_tokens_starting_with(self, characters: str) -> list[int]:
        """Return the ids of the tokens that start with one of `characters`. The token " 1" does not start with 1."""
        return _find_tokens_starting_with(self.tokenizer, characters)


@dataclass(frozen=True)
class _TokenEnds(Sequence[int]):
    """Decodes on access, since a binary search reads only a few entries."""

    tokens: Sequence[int]
    decode_tokens: Callable[[list[int]], str]

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: Any) -> Any:
        token_count = range(len(self))[index] + 1
        return len(self.decode_tokens(list(self.tokens[:token_count])).rstrip("\ufffd"))  # an incomplete character


def _join_segments(left: str, right: str) -> str:
    """Keep a separator where a hidden token splits two numbers, or 5 and 5 would become 55."""
    would_merge_numbers = re.search(r"\d[.,]?\0[.,]?\d", f"{left[-2:]}\0{right[:2]}")
    return f"{left}\n{right}" if would_merge_numbers else left + right


@lru_cache(maxsize=32)
def _tokenize_continuations(tokenizer: Any, leading_text: str, texts: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
    def encode_text(text: str) -> tuple[int, ...]:
        return tuple(tokenizer.encode(text, add_special_tokens=False))

    anchor = encode_text(ANCHOR_TEXT)
    anchored_tokens = {text: encode_text(ANCHOR_TEXT + leading_text + text) for text in texts}
    return tuple(
        tokens[len(anchor) :] if tokens[: len(anchor)] == anchor else encode_text(leading_text + text)
        for text, tokens in anchored_tokens.items()
    )


@lru_cache(maxsize=4)
def _find_tokens_starting_with(tokenizer: Any, characters: str) -> list[int]:
    return sorted(index for token, index in tokenizer.get_vocab().items() if token.startswith(tuple(characters)))
