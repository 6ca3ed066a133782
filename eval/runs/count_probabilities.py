"""Request the probability of every count at a reply's answer position."""

from collections.abc import Sequence
from functools import cache
from string import digits

import numpy as np
from num2words import num2words

from eval.engine.types import Alternatives, RequestOutput
from eval.scoring.parser import Parser, find_count_span
from eval.scoring.replies import parse_count
from vlm_count.errors import UserError

START_OF_FOLLOW_UP = 1  # after the bracket that its cue opened
DEFAULT_MAX_COUNT, MAX_COUNT_LIMIT = 100, 1000
MAX_COUNT_IN_WORDS = 99


def resolve_max_count(max_count: int | None, largest_true_count: int) -> int:
    """Return the largest count to store a probability for.

    The expected count cannot exceed it, so the default leaves room for an overestimate by a factor of 2.

    Args:
        max_count: The value of `--max-count`, or None for the default.
        largest_true_count: The largest true count of the selected rows.

    Raises:
        UserError: If the range of counts would exclude a true count.
    """
    if largest_true_count > MAX_COUNT_LIMIT:
        raise UserError(
            f"--probabilities covers counts up to {MAX_COUNT_LIMIT}, but the largest true count is "
            f"{largest_true_count}. Select fewer rows with --filter count=0-{MAX_COUNT_LIMIT}."
        )
    if max_count is None:
        return min(MAX_COUNT_LIMIT, max(DEFAULT_MAX_COUNT, 2 * largest_true_count))
    if max_count < largest_true_count:
        raise UserError(
            f"--max-count {max_count} is below the largest true count, {largest_true_count}, so it would bound the "
            f"expected count. Omit --max-count, or select fewer rows with --filter count=0-{max_count}."
        )
    return max_count


def build_count_alternatives(max_count: int, parser: Parser, reply: RequestOutput) -> Alternatives | None:
    """Return the counts from 0 to `max_count` as alternatives to the count in `reply`.

    Return None if the reply was cut off, if `parser` disagrees with the built-in one, or if the count has no single
    position, as with a list of points.
    """
    texts = tuple(map(str, range(max_count + 1)))
    question = reply.request.question
    if reply.follow_up:
        start, _ = find_count_span(reply.follow_up.text, question) or (START_OF_FOLLOW_UP, None)
        return Alternatives(start, True, texts, digits)
    parsers_agree = not reply.cut_off and parser.parse_reply(reply.text, question)[0] == parse_count(
        reply.text, question
    )
    span = find_count_span(reply.text, question) if parsers_agree else None
    if span is None:
        return None
    if (first_character := reply.text[span[0]]).isdigit():
        return Alternatives(span[0], False, texts, digits)
    # A model that writes "seven" keeps digits for large counts, so digits alone would inflate its expected count.
    words = _list_number_words(min(max_count, MAX_COUNT_IN_WORDS), first_character.isupper())
    return Alternatives(span[0], False, (*texts, *words), f"{digits}-")  # "twenty" must not go on as "twenty-one"


def sum_over_spellings(log_probs: Sequence[float], max_count: int | None) -> np.ndarray:
    """Return the probability of each count from 0 to `max_count`, from the `log_probs` of its alternatives."""
    counts = np.arange(len(log_probs)) % ((max_count or 0) + 1)
    return np.bincount(counts, weights=np.exp(log_probs))


@cache
def _list_number_words(max_count: int, is_capitalized: bool) -> tuple[str, ...]:
    words = (num2words(count) for count in range(max_count + 1))
    return tuple(word.capitalize() if is_capitalized else word for word in words)
