"""Convert question-answer pairs to rows: one for each counting question, with the count in its reference answer."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from text_to_num import alpha2digit

from eval.data.schema import find_roles, rename_role_columns
from eval.data.source import DataSource, ImageAndMask
from eval.scoring.replies import parse_count
from vlm_count.errors import UserError

NOT_ONE_IMAGE = "entries that do not have exactly one image"
_IMAGE_PLACEHOLDER = re.compile(r"\s*<image(?: \d+)?>\s*")
_COUNTING_QUESTION = re.compile(r"\b(?:how\s+many|count|number\s+of|quantity)\b", re.IGNORECASE)
# "Number of" in "the phone number of the shop", or before a singular noun as in "the number of the bus".
_IDENTIFIER_QUESTION = re.compile(
    r"\b(?:phone|telephone|serial|license|licence|plate|registration|model|jersey|flight|atomic)\s+number\s+of\b"
    r"|\bnumber\s+of\s+(?:the|this|that|his|her)\s+(?!(?:(?!(?:in|on|at|with)\b)[\w-]+\s+){0,3}"
    r"(?:[\w-]+[^\Wisu]s|people|men|women|children|sheep|fish)\b)",
    re.IGNORECASE,
)
_OTHER_QUESTION = re.compile(r"\b(?:what|which|when|where|who|how|is|are|does|do)\b", re.IGNORECASE)


@dataclass(frozen=True)
class AnsweredQuestion:
    """One question about one image, with its reference answer."""

    row_name: str  # for error messages
    image: bytes | Path
    question: str
    answer: str
    extra_columns: Mapping[str, Any]


def build_source(
    file: Path, questions: Sequence[AnsweredQuestion], columns: Mapping[str, str], left_out: Mapping[str, int]
) -> DataSource:
    """Build the rows of the counting questions.

    Args:
        file: The dataset's file, for error messages.
        questions: All of its questions. Those that do not ask for a count, or have no exact one, are skipped.
        columns: The `--column` overrides, as {role: column}.
        left_out: The numbers of items that the reader has skipped, by reason.

    Raises:
        UserError: If no question has a count.
    """
    counting_questions, records, skipped = [], [], Counter(left_out)
    for entry in questions:
        question = _IMAGE_PLACEHOLDER.sub(" ", entry.question).strip()
        if not _is_counting_question(question, entry.answer):
            skipped["questions that do not ask for a count"] += 1
        elif (count := parse_count(entry.answer, question)) is None:
            skipped["questions whose answer is not a count"] += 1
        elif _is_estimate(count, entry.answer):
            skipped["questions whose answer is only an estimate"] += 1
        else:
            counting_questions.append(entry)
            records.append({**entry.extra_columns, "image": None, "question": question, "count": count})
    if not counting_questions:
        reasons = "".join(f" Left out: {count:,} {reason}." for reason, count in (+skipped).items())
        raise UserError(f"{file} has no counting question with a count as its answer.{reasons}")
    table = pd.DataFrame(records)
    roles = find_roles(table.columns, {"mask": "", **columns})

    def read_images(positions: np.ndarray) -> Iterator[ImageAndMask]:
        return ((counting_questions[position].image, None) for position in positions)

    return DataSource(
        file.name,
        rename_role_columns(table, roles, columns),
        roles,
        read_images,
        format_row_name=lambda position: counting_questions[position].row_name,
        left_out=dict(+skipped),
    )


def _is_counting_question(question: str, answer: str) -> bool:
    """Classify `question`, because the answer to "Describe the image" or "What year is it?" may contain a number too.

    A question in another language than English is accepted if `answer` is only a number.
    """
    if _COUNTING_QUESTION.search(question):
        return bool(_COUNTING_QUESTION.search(_IDENTIFIER_QUESTION.sub("", question)))
    return bool(question) and answer.strip(" {}.\n").isdecimal() and not _OTHER_QUESTION.search(question)


def _is_estimate(count: int, answer: str) -> bool:
    """Return whether `answer` hedges `count`. "About 20" is a valid reply from a model, but not a true count."""
    text = alpha2digit(answer.replace(",", ""), "en", threshold=0)
    hedge = r"\b(?:about|around|approximately|approx\.?|roughly|nearly|almost|maybe|perhaps|probably)|[~≈]"
    return bool(re.search(rf"(?:{hedge})[\s{{*]*{count}\b|\b{count}(?: \w+)? or so\b", text, re.IGNORECASE))
