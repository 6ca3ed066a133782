"""Applying a parser to a table of replies, and locating the count within a reply."""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from eval.plugins import compute_callable_digest, get_function_name, load_function
from eval.scoring.markup import strip_thinking
from eval.scoring.mentions import find_mentions
from eval.scoring.points import split_pointing
from eval.scoring.replies import find_example_number, parse_count, read_count
from eval.scoring.text import normalise_reply
from vlm_count.errors import UserError, summarize_exception

BUILT_IN = "built-in"
FROM_FOLLOW_UP, FROM_CUSTOM_PARSER = "follow-up", "own parser"
MAX_COUNT = 10**9 - 1
# Stored beside each reply, and empty for most.
FOLLOW_UP_COLUMNS = {"follow_up": "str", "follow_up_cut_off": "boolean", "refusal": "str"}
PARSED_COLUMNS = ("prediction", "status", "read_from", "example_number", *FOLLOW_UP_COLUMNS)
ANSWER_POSITION_VERSION = 2  # raise it when `find_count_span` would give another span for the same count
MAX_CANDIDATES_PER_END = 16
_WORDS = (
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|[a-z]+teen|twenty|thirty|forty|fifty|sixty"
    "|seventy|eighty|ninety|hundred|thousand"
)
_CANDIDATE = re.compile(
    rf"\d+(?:[.,]\d+)*|\b(?:{_WORDS})(?:[ -](?:and )?(?:{_WORDS}))*\b"
    r"|\b(?:single|lone|solitary|dozen|once|twice|no|none|nothing|any)\b",
    re.IGNORECASE,
)
_EXAMPLE_LEAD = re.compile(r"\b(?:e\.? ?g\.?|example|instance|such as)[ ,:{]*$", re.IGNORECASE)
_DETERMINER = re.compile(r"\b(?:the|these|those|all) (?=\d)")


class Status(StrEnum):
    """Whether a row has a count, or else why not."""

    ANSWERED = "answered"
    NO_COUNT = "no_count"
    CUT_OFF = "cut_off"
    REFUSED = "refused"  # by a server or its content filter


@dataclass(frozen=True)
class Parser:
    """The built-in parser, or a user's function from a reply to a count or None."""

    custom_function: Callable[[str], Any] | None = None
    name: str | None = None  # with a digest of its code

    @classmethod
    def from_spec(cls, spec: str | Callable[[str], Any] | Parser | None) -> Parser:
        """Create a parser from `spec`: a function, "FILE.py:FUNCTION", or "built-in" or None for the default."""
        if isinstance(spec, Parser):
            return spec
        if spec in (None, BUILT_IN, parse_count):
            return cls()
        if callable(spec):
            return cls(spec, f"{get_function_name(spec)}@{compute_callable_digest(spec)[:8]}")
        file, _, name = str(spec).rpartition(":")
        if not file.endswith(".py"):
            raise UserError(f"parser must have the form FILE.py:FUNCTION, got {spec!r}.")
        function, source = load_function(file, name)
        return cls(function, f"{Path(file).name}:{name}@{source[:8]}")

    def parse_reply(self, reply: str, question: str | None = None) -> tuple[int | None, str | None]:
        """Return the count of `reply` and the form that it was read from. A user's function does not get `question`."""
        if self.custom_function is None:
            parsed = read_count(reply, question)
            return (parsed.count, parsed.form) if parsed else (None, None)
        try:
            count: Any = self.custom_function(reply)
        except Exception as error:
            problem = f"{type(error).__name__}: {summarize_exception(error)}"
            raise UserError(f"The parser {self.name} failed on the reply {reply[:80]!r}: {problem}") from error
        if count is None:
            return None, None
        if isinstance(count, bool) or not isinstance(count, Real) or not 0 <= float(count) <= MAX_COUNT or count % 1:
            raise UserError(f"The parser {self.name} gave {count!r} for {reply[:80]!r}, not a whole number or None.")
        return int(float(count)), FROM_CUSTOM_PARSER

    def has_no_count(self, reply: str, question: str | None = None) -> bool:
        """Return whether `reply` to `question` states no count, and so needs a follow-up."""
        return self.parse_reply(reply, question)[0] is None


def parse_replies(rows: pd.DataFrame, cut_off: Any, parser: Parser | None = None) -> pd.DataFrame:
    """Return `rows` with `PARSED_COLUMNS` added.

    Args:
        rows: A table with `reply`, `question`, and any of `FOLLOW_UP_COLUMNS`.
        cut_off: For each row, whether its reply reached the token limit.
        parser: The parser for first replies. Follow-ups always use the built-in one.
    """
    parser, cut_off = parser or Parser(), np.asarray(cut_off, dtype=bool)
    rows = rows.assign(**{name: rows.get(name) for name in FOLLOW_UP_COLUMNS}).astype(FOLLOW_UP_COLUMNS)
    refused = rows["refusal"].notna().to_numpy()
    finished = rows["reply"].mask(cut_off | refused)
    first, read_from = _parse_column(finished, rows["question"], parser)
    complete_follow_ups = rows["follow_up"].mask(rows["follow_up_cut_off"].fillna(False) | finished.isna())
    prediction = first.fillna(_parse_column(complete_follow_ups, rows["question"], Parser())[0])
    return rows.assign(
        prediction=prediction,
        status=np.select(
            [refused, cut_off, prediction.isna()], [Status.REFUSED, Status.CUT_OFF, Status.NO_COUNT], Status.ANSWERED
        ),
        read_from=read_from.mask(first.isna() & prediction.notna(), FROM_FOLLOW_UP),
        example_number=_map_counts(rows["question"], find_example_number),
    )


def find_missing_follow_ups(rows: pd.DataFrame) -> pd.Series:
    """Return a mask of the `rows` whose finished reply has no count and got no follow-up."""
    without_count = rows["status"] == Status.NO_COUNT
    return without_count & rows["follow_up"].isna() if "follow_up" in rows else without_count


def _parse_column(replies: pd.Series, questions: pd.Series, parser: Parser) -> tuple[pd.Series, pd.Series]:
    """Return the count and form of each reply. Both are missing where the reply is."""
    # A user's parser does not receive the question, so it is called once for each distinct reply.
    parser_questions = [
        question if isinstance(question, str) and parser.custom_function is None else None for question in questions
    ]
    read = cache(parser.parse_reply)
    pairs = zip(replies, parser_questions, strict=True)
    results = [read(reply, question) if isinstance(reply, str) else (None, None) for reply, question in pairs]
    counts = pd.Series([count for count, _ in results], replies.index, dtype="Int64")
    return counts, pd.Series([form for _, form in results], replies.index, dtype="str")


def _map_counts(texts: pd.Series, read: Callable[[str], int | None]) -> pd.Series:
    return texts.map({text: read(text) for text in texts.dropna().unique()}).astype("Int64")


def find_count_span(reply: str, question: str | None = None) -> tuple[int, int] | None:
    """Return the character span of the first mention of the final count in `reply` to `question`.

    That is the answer position. The model chooses its count there, even inside a thought. In "There are 7
    circles. {7}" the second 7 is a copy.
    """
    parsed_span = find_parsed_span(reply, question)
    if parsed_span is None:
        return None
    count = parse_count(reply, question)
    candidates = (match for match in _CANDIDATE.finditer(reply, 0, parsed_span[0]) if parse_count(match[0]) == count)
    spans = (match.span() for match in islice(candidates, MAX_CANDIDATES_PER_END))
    return next((span for span in spans if _is_mention(reply, *span, count)), parsed_span)


def contains_number(text: str) -> bool:
    """Return whether `text` has a number, in digits or in words."""
    return _CANDIDATE.search(text) is not None


def _is_mention(reply: str, start: int, end: int, count: int | None) -> bool:
    """Return False for a number that counts no objects, such as a list marker, a coordinate or an example."""
    if count is None or _EXAMPLE_LEAD.search(reply, 0, start):
        return False
    return _count_mentions(f"{reply[:start]}{count + 1}{reply[end:]}", count) < _count_mentions(reply, count)


def _count_mentions(reply: str, count: int) -> int:
    # The parser does not take "the 7 circles" as an answer, but a later 7 is still a copy of it.
    text = _DETERMINER.sub("", normalise_reply(split_pointing(reply).prose))
    return sum(mention.count == count for mention in find_mentions(text))


def find_parsed_span(reply: str, question: str | None = None) -> tuple[int, int] | None:
    """Return the span of `reply` to `question` that the parser reads: changing it changes the parsed count."""
    parsed = read_count(reply, question)
    if parsed is None or parsed.form == "points":
        return None
    count = parsed.count
    spans = [match.span() for match in _CANDIDATE.finditer(reply, len(reply) - len(strip_thinking(reply)))]
    words = [(a, b) for a, b in spans if not reply[a].isdigit()]
    equal = [(a, b) for a, b in spans if parse_count(reply[a:b]) == count] or words
    # Each trial reads the whole reply again, so their number is bounded.
    candidates = sorted({*equal[:MAX_CANDIDATES_PER_END], *equal[-MAX_CANDIDATES_PER_END:]})
    influential = []
    for start, end in candidates:
        changed = parse_count(f"{reply[:start]}{count + 1}{reply[end:]}", question)
        if changed == count + 1:
            return start, end
        if changed != count:
            influential.append((start, end))
    return next(iter(influential or equal), None)  # a repeated count: the first is where the model chose it


def find_count_tokens(reply: str, token_ends: Sequence[int], question: str | None = None) -> range | None:
    """Return the answer position of `reply` to `question` as token indices.

    `token_ends` holds the length of the text after each token.
    """
    span = find_count_span(reply, question)
    return range(bisect_right(token_ends, span[0]), bisect_right(token_ends, span[1] - 1) + 1) if span else None
