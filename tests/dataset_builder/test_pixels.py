"""The built images, checked without the drawing code."""

import io

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image
from scipy import ndimage

pytestmark = pytest.mark.slow

COUNTS = [1, 2, 5, 19, 34, 49, 50]


@pytest.fixture(scope="module")
def rows(dataset):
    filters = [("prompt_level", "=", "P1"), ("count", "in", COUNTS)]
    table = pq.read_table(next(dataset.glob("main/*.parquet")), filters=filters)
    assert len(table) == 40 * len(COUNTS)
    return [row | {"foreground": segment_foreground(row)} for row in table.to_pylist()]


def decode_pixels(row, column="image"):
    return np.asarray(Image.open(io.BytesIO(row[column]["bytes"]))).astype(np.int16)


def segment_foreground(row):
    image = decode_pixels(row)
    if row["factor"] == "background_texture":  # two light tones
        return image.max(axis=2) < 110
    distance = np.abs(image - image[0, 0]).max(axis=2)
    return ndimage.binary_fill_holes(distance > min(distance.max() / 2, 100))


def find_row(rows, factor, level, count=5):
    return next(row for row in rows if (row["factor"], row["level"], row["count"]) == (factor, level, count))


def test_counts_match_connected_components(rows):
    for row in rows:
        labels, component_count = ndimage.label(row["foreground"], np.ones((3, 3)))
        assert component_count == row["count"] == len(row["centers"]) == len(row["sizes"]), row["id"]
        centres = np.array(ndimage.center_of_mass(labels > 0, labels, range(1, component_count + 1)))[:, ::-1] + 0.5
        assert np.abs(centres[:, None] - np.array(row["centers"])).max(axis=2).min(axis=1).max() < 1, row["id"]


def test_masks_match_separated_objects(rows):
    for row in rows:
        mask, foreground = decode_pixels(row, "mask"), row["foreground"]
        assert set(np.unique(mask)) == {0, 255}
        assert (foreground & (mask > 0)).sum() / (foreground | (mask > 0)).sum() > 0.93, row["id"]
        dilated = ndimage.binary_dilation(mask, iterations=1)
        assert ndimage.label(dilated, np.ones((3, 3)))[1] == row["count"], row["id"]
        assert dilated.sum() == dilated[1:-1, 1:-1].sum(), row["id"]


def test_positions_match_across_conditions(rows):
    assert len({(row["layout_id"], str(row["centers"])) for row in rows}) == len(COUNTS)


@pytest.mark.parametrize("level", ["baseline", "square", "triangle", "hexagon", "star"])
def test_shapes_have_equal_antialiased_area(rows, level):
    darkness = (
        1 - decode_pixels(find_row(rows, "baseline" if level == "baseline" else "object_shape", level))[..., 0] / 255
    )
    assert darkness.sum() / 5 == pytest.approx(np.pi * 16**2, rel=0.01)
    assert ((darkness > 0) & (darkness < 1)).sum() > 5 * 50


@pytest.mark.parametrize("factor", ["object_texture", "background_texture"])
@pytest.mark.parametrize(
    ("level", "direction"),
    [("horizontal stripes", (0, 1)), ("vertical stripes", (1, 0)), ("diagonal stripes", (1, -1))],
)
def test_stripes_follow_named_direction(rows, factor, level, direction):
    row = find_row(rows, factor, level, count=1)
    x, y = map(int, row["centers"][0]) if factor == "object_texture" else (400, 400)
    green = decode_pixels(row)[..., 1]
    patch = green[y - 9 : y + 9, x - 9 : x + 9]
    assert np.ptp(patch) > 40
    assert (
        patch == green[y - 9 + direction[0] : y + 9 + direction[0], x - 9 + direction[1] : x + 9 + direction[1]]
    ).all()


def test_all_conditions_render_distinct_images(rows):
    assert len({row["image"]["bytes"] for row in rows if row["count"] == 5}) == 40
