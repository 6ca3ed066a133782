"""`arrangement`: the same number of circles, placed and sized in different ways."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat

from dataset_builder.arrangements import ARRANGEMENTS, OVERLAPPING, PlacementArea
from dataset_builder.conditions import BASELINE
from dataset_builder.examples import Config, Example, build_dot_scene, create_single_prompt_example
from dataset_builder.layouts import GAP, Layout, Point, scatter_centres, shuffle_points
from dataset_builder.questions import build_count_question
from dataset_builder.scene import CANVAS, IMAGE_SIDE

RADIUS = 7
RADIUS_BY_SIZE = {"small": 4, "large": 11}
PLACEMENT_AREA = PlacementArea(spacing=2 * RADIUS + GAP, margin=16, canvas=CANVAS, radius=RADIUS)
PLACEMENT_AREAS = {
    "grid": replace(PLACEMENT_AREA, spacing=32),
    "line": PLACEMENT_AREA,
    "clusters": PLACEMENT_AREA,
    OVERLAPPING: PLACEMENT_AREA,
}
PATCH_SIDE = 32  # Qwen3-VL's tokens; every border of SmolVLM's 64 px tokens is among these


def _generate_examples(layout: Layout) -> Iterator[Example]:
    count, random = layout.count, layout.create_rng("arrangement")

    def create_example(factor: str, level: str, centres: list[Point], radius: int = RADIUS) -> Example:
        return create_single_prompt_example(
            factor, level, build_dot_scene(centres, repeat(radius)), build_count_question("circles")
        )

    scattered = scatter_centres(random, count, 2 * max(RADIUS_BY_SIZE.values()) + GAP, PLACEMENT_AREA.margin)
    yield create_example(BASELINE, BASELINE, scattered)
    for level, area in PLACEMENT_AREAS.items():
        yield create_example("arrangement", level, ARRANGEMENTS[level].generate_centres(random, count, area))
    for level, radius in RADIUS_BY_SIZE.items():
        yield create_example("size", level, scattered, radius)
    steps = range(PATCH_SIDE, IMAGE_SIDE, PATCH_SIDE)
    corners = shuffle_points(random, [(x, y) for x in steps for y in steps])[:count]
    yield create_example("patches", "on centres", [(x - PATCH_SIDE // 2, y - PATCH_SIDE // 2) for x, y in corners])
    yield create_example("patches", "across borders", corners)


CONFIG = Config(
    "placement, size and patch borders, with counts to 200",
    _generate_examples,
    dict.fromkeys([3, 5, 8, 12, 17, 23, 34, 47, 70, 100, 140, 200], 3),
    "7b522fba3cdc85d5",
)
