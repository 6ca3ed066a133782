"""`magnitude`: the count, decorrelated from total area and from spatial extent."""

import math
from collections.abc import Iterator

from dataset_builder.conditions import BASELINE
from dataset_builder.examples import Config, Example, build_dot_scene, create_single_prompt_example
from dataset_builder.layouts import GAP, Layout, Point, Random, scatter_centres
from dataset_builder.questions import build_count_question
from dataset_builder.scene import IMAGE_SIDE

RADIUS = 10
TOTAL_AREA_RADII = {"small": 24.0, "large": 42.0}  # the radius of one circle with the whole area
CELL_SIDES = {"dense": 36, "sparse": 70}  # the side of the square area per object
HULL_SIDES = {"small": 220, "large": 440}
MIXED_RADII = (5, 7, 10, 14, 19)


def _scatter_in_square(random: Random, count: int, side: float, radius: float) -> list[Point]:
    """Scatter centres in a square with one on each corner, so that the square is their convex hull."""
    low = int(IMAGE_SIDE - side) // 2
    corners = [(x, y) for x in (low, IMAGE_SIDE - low) for y in (low, IMAGE_SIDE - low)]
    return scatter_centres(random, count, spacing=2 * math.ceil(radius) + GAP, margin=low, fixed_centres=corners)


def _generate_examples(layout: Layout) -> Iterator[Example]:
    count, random = layout.count, layout.create_rng("magnitude")
    scattered = scatter_centres(random, count)

    def create_example(factor: str, level: str, centres: list[Point], radii: list[float]) -> Example:
        return create_single_prompt_example(
            factor,
            level,
            build_dot_scene(centres, radii),
            build_count_question("circles"),
            total_area=round(math.pi * math.fsum(radius * radius for radius in radii)),
            hull_area=_compute_hull_area(centres),
        )

    default_radii: list[float] = [RADIUS] * count
    yield create_example(BASELINE, BASELINE, scattered, default_radii)
    for level, radius in TOTAL_AREA_RADII.items():
        yield create_example("constant_area", level, scattered, [round(radius / math.sqrt(count), 2)] * count)
    for level, side in CELL_SIDES.items():
        yield create_example(
            "constant_density", level, _scatter_in_square(random, count, side * math.sqrt(count), RADIUS), default_radii
        )
    for level, side in HULL_SIDES.items():
        yield create_example("constant_hull", level, _scatter_in_square(random, count, side, RADIUS), default_radii)
    yield create_example(
        "sizes", "mixed", scattered, [MIXED_RADII[int(random() * len(MIXED_RADII))] for _ in range(count)]
    )


def _compute_hull_area(centres: list[Point]) -> int:
    from scipy.spatial import ConvexHull

    return round(2 * ConvexHull(centres).volume) // 2  # twice the area is a whole number, so rounding never ties


CONFIG = Config(
    "count against total area, density and convex hull",
    _generate_examples,
    dict.fromkeys([4, 5, 6, 7, 9, 11, 13, 16, 20, 24, 30, 36], 4),
    "649e26328a6690e3",
    columns={
        "total_area": ("int32", "of all objects, in square pixels"),
        "hull_area": ("int32", "of the convex hull of their centres"),
    },
)
