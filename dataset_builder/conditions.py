"""The 40 conditions of the grid: the baseline, and one property changed at a time."""

from dataclasses import dataclass
from itertools import cycle

from dataset_builder.layouts import RADIUS, Point
from dataset_builder.scene import PLAIN_TEXTURE, SOLID, Background, Item, ObjectStyle, Scene

BASELINE = "baseline"
MULTICOLOR = "multicolor"
MULTICOLOR_CYCLE = ("red", "blue", "green", "yellow", "purple", "orange")


def build_object_styles(color: str, shape: str, texture: str, radius: float) -> list[ObjectStyle]:
    """Return the styles that the objects of an image cycle through.

    Each has `shape`, `texture` and `radius`. There is one style, unless `color` is `MULTICOLOR`.
    """
    return [
        ObjectStyle(style_color, shape, texture, radius)
        for style_color in (MULTICOLOR_CYCLE if color == MULTICOLOR else [color])
    ]


@dataclass(frozen=True)
class Condition:
    """One condition of `main`. Its fields are dataset columns, and describe the rendered image."""

    factor: str
    level: str
    object_color: str = "black"
    object_shape: str = "circle"
    object_texture: str = SOLID
    background_color: str = "white"
    background_texture: str = PLAIN_TEXTURE

    def build_scene(self, centres: list[Point]) -> Scene:
        """Build the scene with an object at each of `centres`."""
        styles = cycle(build_object_styles(self.object_color, self.object_shape, self.object_texture, RADIUS))
        items = tuple(Item(x, y, next(styles)) for x, y in centres)
        return Scene(Background(self.background_color, self.background_texture), items)


def _vary_factor(factor: str, levels: list[str], **fixed_levels: str) -> list[Condition]:
    return [Condition(factor, level, **{factor: level}, **fixed_levels) for level in levels]


_COLORS = ["red", "yellow", "blue", "light gray", "green"]
_TEXTURES = [
    "crosshatch",
    "diagonal stripes",
    "dots",
    "horizontal stripes",
    "vertical stripes",
    "linear gradient",
    "radial gradient",
    "zigzag",
]

CONDITIONS = [
    Condition(BASELINE, BASELINE),
    *_vary_factor("object_color", ["white", *_COLORS, MULTICOLOR]),
    *_vary_factor("object_shape", ["square", "triangle", "hexagon", "star"]),
    *_vary_factor("object_texture", ["checkerboard", "concentric circles", *_TEXTURES], object_color="blue and green"),
    *_vary_factor("background_color", ["black"], object_color="white"),
    *_vary_factor("background_color", _COLORS),
    *_vary_factor(
        "background_texture",
        ["checkerboard", "concentric rings", *_TEXTURES, "bubbles", "noise"],
        background_color="white and light gray",
    ),
]
