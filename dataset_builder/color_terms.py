"""Whether the colour that a question names also describes another colour."""

import colorsys
from bisect import bisect_right

from dataset_builder.colors import AND, Tone, compute_color_distance, parse_color

# The start of each term's hue range, in degrees.
HUE_TERMS = {0: "red", 15: "orange", 45: "yellow", 70: "green", 165: "cyan", 190: "blue", 260: "purple", 315: "pink"}
HUE_TERMS |= {345: "red"}
BASIC_TERMS = sorted({*HUE_TERMS.values(), "black", "white", "gray", "brown"})
MIN_CHROMA = 0.12  # the range of the RGB components, from 0 to 1, below which a tone has no hue
MIN_SHADE_DISTANCE = 25  # in CIELAB, between a specific colour such as "crimson" and another of the same basic term


def is_described_by_color(question_color: str, other_color: str) -> bool:
    """Return whether a question about objects of `question_color` could include objects of `other_color`.

    Each is a name, a hex code, or two of these joined by "and".
    """
    return all(
        any(_is_described_by_tone(part, other_part) for other_part in other_color.split(AND))
        for part in question_color.split(AND)
    )


def _is_described_by_tone(question_color: str, other_color: str) -> bool:
    if _get_basic_term(question_color) != _get_basic_term(other_color):
        return False
    return (
        question_color in BASIC_TERMS
        or compute_color_distance(parse_color(question_color), parse_color(other_color)) < MIN_SHADE_DISTANCE
    )


def _get_basic_term(color: str) -> str:
    """Return the term with which the name ends, as "blue" in "royal blue", or else the one for its tone."""
    return next((term for term in BASIC_TERMS if color.endswith(term)), None) or _classify_tone(parse_color(color))


def _classify_tone(tone: Tone) -> str:
    hue, saturation, value = colorsys.rgb_to_hsv(*(component / 255 for component in tone))
    if saturation * value < MIN_CHROMA:
        return "black" if value < 0.22 else "white" if value > 0.92 else "gray"
    starts = list(HUE_TERMS)
    term = HUE_TERMS[starts[bisect_right(starts, 360 * hue) - 1]]
    if term == "red" and saturation < 0.4 and value > 0.8:
        return "pink"
    return "brown" if term == "orange" and value < 0.7 else term
