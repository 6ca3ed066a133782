"""Question templates for the five prompt levels, from generic (P1) to compositional (P5)."""

import re
from dataclasses import asdict

from dataset_builder.conditions import MULTICOLOR, Condition

INSTRUCTION_PREFIX = "Answer the count within curly brackets"
INSTRUCTION = INSTRUCTION_PREFIX + ", eg.{10}"
INSTRUCTION_WITHOUT_EXAMPLE = INSTRUCTION_PREFIX + "."
FIRST_PROMPT_LEVEL = "P1"

# Each prompt level is (what to count, the background to mention).
_GENERIC_LEVELS = [("distinct objects", ""), ("{colored} objects", "")]
_OBJECT_LEVELS = [
    *_GENERIC_LEVELS,
    ("{colored} {object_shape}s", ""),
    ("{colored} {object_shape}s", "{background_color}"),
    ("solid {colored} {object_shape}s", "plain {background_color}"),
]
_TEXTURE_LEVELS = [
    *_GENERIC_LEVELS,
    ("objects with {object_texture} pattern", ""),
    ("{colored} objects with {object_texture} pattern", ""),
    ("{colored} {object_shape}s with {object_texture} pattern", ""),
]
_BACKGROUND_LEVELS = [
    *_GENERIC_LEVELS,
    ("objects", "{level}"),
    ("{colored} objects", "{level}"),
    ("{colored} {object_shape}s", "{level}"),
]
_LEVELS_BY_FACTOR = {
    "object_texture": _TEXTURE_LEVELS,
    "background_color": _BACKGROUND_LEVELS,
    "background_texture": _BACKGROUND_LEVELS,
}


def build_prompt_levels(condition: Condition) -> dict[str, str]:
    """Return the question of each prompt level for `condition`, by level name."""
    colored = MULTICOLOR if condition.object_color == MULTICOLOR else f"{condition.object_color} color"
    questions = {}
    for number, (subject, background) in enumerate(_LEVELS_BY_FACTOR.get(condition.factor, _OBJECT_LEVELS), start=1):
        template = f"Count the number of {subject} in this image{background and f' with {background} background'}."
        questions[f"P{number}"] = f"{template.format(colored=colored, **asdict(condition))} {INSTRUCTION}"
    return questions


def build_count_question(subject: str, example: int | None = None) -> str:
    """Build the question that counts `subject`.

    The instruction has an example number only if `example` is set, because it anchors the answers of small models.
    """
    ending = "." if example is None else f", eg.{{{example}}}"
    return f"Count the number of {subject} in this image. {INSTRUCTION_PREFIX}{ending}"


def replace_instruction(question: str, instruction: str) -> str:
    """Append `instruction` to `question`, replacing the default answer instruction if the question ends in it."""
    stem = re.sub(rf"{INSTRUCTION_PREFIX}(\.|, eg\.\{{\d+\}})$", "", question)
    return f"{stem.rstrip()} {instruction}".strip()
