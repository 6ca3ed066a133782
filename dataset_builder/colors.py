"""Named colours, texture tones, and perceptual colour distance."""

import math
from collections.abc import Iterable
from functools import lru_cache
from itertools import product, starmap

from PIL import ImageColor

Tone = tuple[float, ...]  # red, green and blue, from 0 to 255

COLORS: dict[str, Tone] = {
    "black": (0, 0, 0),
    "white": (255, 255, 255),
    "red": (230, 25, 25),
    "yellow": (255, 215, 0),
    "blue": (30, 90, 255),
    "light gray": (200, 200, 200),
    "green": (20, 165, 60),
    "orange": (255, 130, 0),
    "purple": (145, 40, 200),
}
# A texture's two tones differ in brightness too, or it would vanish in gray scale.
TONE_PAIRS: dict[str, tuple[Tone, Tone]] = {
    "blue and green": ((15, 45, 200), (50, 215, 80)),
}
AND = " and "  # between the two colours of a texture
SHADE = 55  # from white to light gray
MIN_COLOR_DIFFERENCE = 5  # in CIELAB, where about 2.3 is just noticeable
_RGB_TO_XYZ = ((0.4124, 0.3576, 0.1805), (0.2126, 0.7152, 0.0722), (0.0193, 0.1192, 0.9505))


def parse_color(color: str) -> Tone:
    """Return the RGB tone of `color`: a key of `COLORS`, a CSS name or a hex code."""
    return COLORS.get(color) or ImageColor.getrgb(color.replace(" ", ""))


def get_object_tones(color: str) -> tuple[Tone, Tone]:
    """Return the two tones of an object texture in `color`. A single colour pairs with its tint."""
    return _parse_tone_pair(color) or (parse_color(color), tuple((value + 2 * 255) / 3 for value in parse_color(color)))


def get_background_tones(color: str) -> tuple[Tone, Tone]:
    """Return the two tones of a background texture in `color`.

    A single colour pairs with a close shade, so that objects stay visible.
    """
    if pair := _parse_tone_pair(color):
        return pair
    return parse_color(color), tuple(value - SHADE if value >= 128 else value + SHADE for value in parse_color(color))


def _parse_tone_pair(color: str) -> tuple[Tone, Tone] | None:
    first, is_pair, second = color.partition(AND)
    return TONE_PAIRS.get(color) or ((parse_color(first), parse_color(second)) if is_pair else None)


def has_similar_tones(first: Iterable[Tone], second: Iterable[Tone]) -> bool:
    """Return whether any tone of `first` is within `MIN_COLOR_DIFFERENCE` of any tone of `second`."""
    return min(starmap(compute_color_distance, product(first, second))) < MIN_COLOR_DIFFERENCE


def compute_color_distance(first: Tone, second: Tone) -> float:
    """Return the distance between the tones `first` and `second` in CIELAB."""
    return math.dist(_convert_to_lab(first), _convert_to_lab(second))


@lru_cache(maxsize=4096)
def _convert_to_lab(tone: Tone) -> Tone:
    """Convert an sRGB tone to CIELAB under D65."""
    linear = [((value / 255 + 0.055) / 1.055) ** 2.4 if value > 10.31 else value / 3294.6 for value in tone]
    xyz = (sum(map(math.prod, zip(row, linear, strict=True))) / sum(row) for row in _RGB_TO_XYZ)
    x, y, z = (math.cbrt(ratio) if ratio > 0.008856 else 7.787 * ratio + 4 / 29 for ratio in xyz)
    return 116 * y - 16, 500 * (x - y), 200 * (y - z)
