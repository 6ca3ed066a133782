"""Spatial arrangements of objects, each with its capacity."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from dataset_builder.layouts import Point, Random, scatter_centres, shuffle_points
from dataset_builder.scene import Canvas

SCATTERED, OVERLAPPING = "scattered", "partial overlap"
OBJECTS_PER_LINE_TURN = 2  # objects between two rows of a line
CLUSTER_HALF_SIDE = 0.7  # half the side of a cluster's square, in spacings, for each square root of its size
OVERLAP_DISTANCE = 1.6  # in radii: a pair has a clear waist


@dataclass(frozen=True)
class PlacementArea:
    """The constraints on object centres: at least `spacing` pixels apart, and `margin` pixels from the border."""

    spacing: int
    margin: int
    canvas: Canvas
    radius: float  # of the largest object

    @property
    def spans(self) -> tuple[int, int]:
        """The horizontal and vertical distance between the first and the last valid centre."""
        return self.canvas[0] - 2 * self.margin, self.canvas[1] - 2 * self.margin


@dataclass(frozen=True)
class Arrangement:
    """A generator of object centres, with the maximum object count that it supports in an area."""

    generate_centres: Callable[[Random, int, PlacementArea], list[Point]]
    capacity: Callable[[PlacementArea], int]


def _generate_scattered(random: Random, count: int, area: PlacementArea) -> list[Point]:
    return scatter_centres(random, count, area.spacing, area.margin, canvas=area.canvas)


def _compute_scatter_capacity(area: PlacementArea) -> int:
    """Use a packing density of 0.62. Rejection sampling jams at about 0.70, and slows without bound near that."""
    return max(1, int(0.62 * math.prod(span / area.spacing + 0.65 for span in area.spans)))


def _translate_randomly(random: Random, points: list[Point], area: PlacementArea) -> list[Point]:
    """Translate `points` by one random offset that keeps them within the margins."""
    dx, dy = (
        area.margin - min(axis) + int(random() * (span - max(axis) + min(axis) + 1))
        for axis, span in zip(zip(*points, strict=True), area.spans, strict=True)
    )
    return [(x + dx, y + dy) for x, y in points]


def _compute_grid_size(area: PlacementArea) -> list[int]:
    return [span // area.spacing + 1 for span in area.spans]


def _generate_grid(random: Random, count: int, area: PlacementArea) -> list[Point]:
    """Generate a grid that is as close to square as the canvas allows."""
    max_columns, max_rows = _compute_grid_size(area)
    columns = min(max_columns, max(math.isqrt(count - 1) + 1, math.ceil(count / max_rows)))
    cells = (divmod(index, columns) for index in range(count))
    return _translate_randomly(random, [(column * area.spacing, row * area.spacing) for row, column in cells], area)


def _compute_line_length(area: PlacementArea) -> int:
    return max(1, area.spans[0] // area.spacing)


def _generate_line(random: Random, count: int, area: PlacementArea) -> list[Point]:
    """Generate a horizontal line that turns back at the border."""
    length, points = _compute_line_length(area), []
    for index in range(count):
        row, offset = divmod(index, length + OBJECTS_PER_LINE_TURN)
        x = min(offset, length - 1)
        grid_x, grid_y = length - 1 - x if row % 2 else x, row * (OBJECTS_PER_LINE_TURN + 1) + offset - x
        points.append((grid_x * area.spacing, grid_y * area.spacing))
    return _translate_randomly(random, points, area)


def _compute_line_capacity(area: PlacementArea) -> int:
    turns, remainder = divmod(area.spans[1] // area.spacing, OBJECTS_PER_LINE_TURN + 1)
    return turns * (_compute_line_length(area) + OBJECTS_PER_LINE_TURN) + _compute_line_length(area) + remainder


def _generate_clusters(random: Random, count: int, area: PlacementArea) -> list[Point]:
    """Generate two to four clusters, each centred in a quadrant of the canvas."""
    width, height = area.canvas
    cluster_centres = [(x * width // 4, y * height // 4) for x in (1, 3) for y in (1, 3)]
    cluster_centres = shuffle_points(random, cluster_centres)[: min(4, max(2, count // 3))]
    points = []
    for index, (x, y) in enumerate(cluster_centres):
        size = len(range(index, count, len(cluster_centres)))
        half_side = math.ceil(CLUSTER_HALF_SIDE * area.spacing * math.sqrt(size))
        cluster = scatter_centres(random, size, area.spacing, margin=0, canvas=(2 * half_side, 2 * half_side))
        points += [(x - half_side + u, y - half_side + v) for u, v in cluster]
    return points


def _compute_cluster_capacity(area: PlacementArea) -> int:
    size = int((max(0, min(area.canvas) // 4 - area.margin) / (CLUSTER_HALF_SIDE * area.spacing)) ** 2)
    return 4 * size if size >= 4 else 2 * size


def _get_pair_area(area: PlacementArea) -> PlacementArea:
    length = round(OVERLAP_DISTANCE * area.radius) + 1
    return replace(area, spacing=area.spacing + length, margin=area.margin + math.ceil(length / 2))


def list_overlap_offsets(radius: float) -> list[Point]:
    """Return the possible offsets between the two centres of an overlapping pair of objects of `radius`."""
    straight, diagonal = (round(OVERLAP_DISTANCE * radius * scale) for scale in (1, math.sqrt(0.5)))
    return [(straight, 0), (diagonal, diagonal), (0, straight), (-diagonal, diagonal)]


def _generate_overlapping(random: Random, count: int, area: PlacementArea) -> list[Point]:
    """Generate pairs of partly overlapping objects."""
    offsets = list_overlap_offsets(area.radius)
    points = []
    for x, y in _generate_scattered(random, (count + 1) // 2, _get_pair_area(area)):
        dx, dy = offsets[int(random() * len(offsets))]
        points += [(x - dx // 2, y - dy // 2), (x - dx // 2 + dx, y - dy // 2 + dy)]
    return points[:count]


def _compute_overlap_capacity(area: PlacementArea) -> int:
    pair_area = _get_pair_area(area)
    return 2 * _compute_scatter_capacity(pair_area) if min(pair_area.spans) >= 0 else 0


ARRANGEMENTS = {
    SCATTERED: Arrangement(_generate_scattered, _compute_scatter_capacity),
    "grid": Arrangement(_generate_grid, lambda area: math.prod(_compute_grid_size(area))),
    "line": Arrangement(_generate_line, _compute_line_capacity),
    "clusters": Arrangement(_generate_clusters, _compute_cluster_capacity),
    OVERLAPPING: Arrangement(_generate_overlapping, _compute_overlap_capacity),
}
