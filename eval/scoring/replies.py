"""Parsing the count of one reply. Any change to the result must raise `SCORER_VERSION`."""

import re
from dataclasses import dataclass
from typing import Literal

from eval.scoring.markup import ANSWER_TAGS, is_mid_thought, strip_thinking
from eval.scoring.mentions import Claim, Mention, classify_claim, create_mention, find_mentions
from eval.scoring.points import split_pointing
from eval.scoring.relevance import choose_for_noun
from eval.scoring.selection import (
    CORRECTS,
    DECLINES,
    choose_for_quantity,
    choose_in_brackets,
    choose_in_text,
)
from eval.scoring.text import CountedNoun, find_counted_noun, normalise_reply

_EXAMPLE = re.compile(r"\b(?:e\.? ?g\.?|for example|for instance|such as)[ ,:]*\{+ ?(\d{1,9}) ?\}+", re.IGNORECASE)
_END_TAG = re.compile(r"</s>|<\|[a-z_]+\|>|<end_of_[a-z]+>")  # some servers leave these in
_LATEX_ARGUMENT = re.compile(r"([\^_]|\\sqrt)\{([^{}]*)\}")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}")
_BRACKETS = re.compile(r"\{([^{}]*)\}")


@dataclass(frozen=True)
class ParsedCount:
    """A count, and the form in which the reply gave it."""

    count: int
    form: Literal["brackets", "text", "points"]


def parse_count(reply: str, question: str | None = None) -> int | None:
    """Parse the count that a reply states.

    Args:
        reply: The model's reply, with any thinking.
        question: The question that it answers. Its counted noun decides which number of the reply is the count.

    Returns:
        The count, or None if the reply states none or is ambiguous.
    """
    parsed = read_count(reply, question)
    return parsed.count if parsed else None


def read_count(reply: str, question: str | None = None) -> ParsedCount | None:
    """Parse the count that a reply states, with the form in which it states it.

    Args:
        reply: The model's reply, with any thinking.
        question: The question that it answers.

    Returns:
        The count that `parse_count` gives and its form, or None.
    """
    if is_mid_thought(reply):
        return None
    pointing = split_pointing(strip_thinking(reply))
    text = normalise_reply(_strip_markup(pointing.prose))
    noun = find_counted_noun(question) if question else None
    if bracketed := _find_bracketed_mentions(text, noun):
        count = choose_in_brackets(bracketed, text)
        if noun and len(bracketed) > 1:
            count = choose_for_noun(bracketed, text, noun, count)
        return (
            None if count is None or _is_retracted(count, text, bracketed[-1].start) else ParsedCount(count, "brackets")
        )
    mentions = find_mentions(text, noun)
    if (count := _choose_count(mentions, text, noun)) is not None:
        return ParsedCount(count, "text")
    if question and (count := choose_for_quantity(mentions, text, question)) is not None:
        return ParsedCount(count, "text")
    if pointing.count is None or DECLINES.search(text):
        return None
    named = {str(mention.count) for mention in mentions} | set(re.findall(r"\d+", text))
    return ParsedCount(pointing.count, "points") if named <= {str(pointing.count)} else None


def find_example_number(question: str) -> int | None:
    """Return the number that `question` gives as an example of the answer format, if any."""
    match = _EXAMPLE.search(question) or re.search(r"\{ ?(\d{1,9}) ?\}", question)
    return int(match[1]) if match else None


def _strip_markup(text: str) -> str:
    """Return `text` with curly brackets around its answers and nowhere else."""
    for tag, bracket in ANSWER_TAGS.items():
        text = text.replace(tag, bracket)
    text = _END_TAG.sub("\n", text).strip()
    text = _LATEX_FRACTION.sub(r"\1/\2", _LATEX_ARGUMENT.sub(r"^\2", text))
    if _EXAMPLE.fullmatch(text.rstrip(".")):  # on its own it copies the form, and the number is the model's
        return text
    return _EXAMPLE.sub(" ", text)


def _choose_count(mentions: list[Mention], text: str, noun: CountedNoun | None) -> int | None:
    count = choose_in_text(mentions, text)
    return choose_for_noun(mentions, text, noun, count) if noun else count


def _find_bracketed_mentions(text: str, noun: CountedNoun | None) -> list[Mention]:
    """Return one mention for each pair of curly brackets that holds a number."""
    mentions = []
    for match in _BRACKETS.finditer(text):
        content = match[1].strip()
        if inside := find_mentions(content, noun):
            mentions.append(
                create_mention(text, *match.span(), _choose_count(inside, content, noun if len(inside) > 1 else None))
            )
    return mentions


def _is_retracted(count: int, text: str, last_bracket: int) -> bool:
    """Return whether `text` corrects its last bracketed number, or names another number as the answer."""
    rest = text[text.index("}", last_bracket) + 1 :]
    correction = CORRECTS.search(rest)
    others = [mention for mention in find_mentions(rest) if mention.count != count]
    if correction and any(mention.start > correction.start() for mention in others):
        return True
    return any(classify_claim(mention) >= Claim.CONCLUSION for mention in others)
