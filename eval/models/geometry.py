"""The image region that each image token covers, for each tiling scheme, and conversions between pixels and tokens."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import ndimage

from eval import compat

MIN_OBJECT_COVERAGE = 0.1  # a token is on an object if the mask covers more than this fraction of it


@dataclass(frozen=True)
class Grid:
    """Tokens in row-major order over `box`, which is in fractions of the image and may extend beyond it."""

    rows: int
    columns: int
    box: tuple[float, float, float, float] = (0.0, 0.0, 1.0, 1.0)  # left, top, right, bottom
    row_ends: bool = False  # whether each row ends with a separator token, which covers no pixels

    @property
    def size(self) -> int:
        """The number of tokens, including row separators."""
        return self.rows * (self.columns + self.row_ends)

    def compute_overlaps(self, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the fraction of each pixel inside each token, per axis, for an image of `height` × `width`.

        The shapes are [token rows, height] and [token columns, width].
        """
        left, top, right, bottom = self.box
        row_overlap = _compute_axis_overlap(np.linspace(top, bottom, self.rows + 1) * height, height)
        column_overlap = _compute_axis_overlap(np.linspace(left, right, self.columns + 1) * width, width)
        return row_overlap, np.pad(column_overlap, ((0, int(self.row_ends)), (0, 0)))

    def compute_token_area(self, height: int, width: int) -> float:
        """Return the area of one token, in pixels of an image of `height` × `width`."""
        left, top, right, bottom = self.box
        return (right - left) * width * (bottom - top) * height / (self.rows * self.columns)


View = list[Grid]  # one encoding of the whole image: its tiles, or a thumbnail


def _compute_axis_overlap(edges: np.ndarray, pixel_count: int) -> np.ndarray:
    starts = np.arange(pixel_count)
    # Separate statements, because mypy takes minutes to resolve nested NumPy overloads.
    upper: np.ndarray = np.minimum(edges[1:, None], starts + 1)
    lower: np.ndarray = np.maximum(edges[:-1, None], starts)
    return (upper - lower).clip(0, 1).astype("f4")


def build_tile_view(rows: int, columns: int, side: int) -> View:
    """Return a view of `rows` × `columns` equal tiles, each of `side` × `side` tokens."""
    return [
        Grid(side, side, (column / columns, row / rows, (column + 1) / columns, (row + 1) / rows))
        for row in range(rows)
        for column in range(columns)
    ]


def compute_mask_coverage(views: list[View], mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each token of `views`, the fraction that `mask` covers and whether it is on an object.

    A token is on an object if its coverage exceeds `MIN_OBJECT_COVERAGE`, or if it contains the largest part of a
    connected component of `mask` within its view.
    """
    labels, _ = ndimage.label(mask, structure=np.ones((3, 3)))
    objects = [(box, (labels[box] == label).astype("f4")) for label, box in enumerate(ndimage.find_objects(labels), 1)]
    coverages, on_object = [], []
    for view in views:
        overlaps = [grid.compute_overlaps(*mask.shape) for grid in view]
        areas = np.concatenate([np.full(grid.size, grid.compute_token_area(*mask.shape)) for grid in view])
        covered, has_largest_part = np.zeros(len(areas)), np.zeros(len(areas), dtype=bool)
        for (ys, xs), pixels in objects:
            parts = np.concatenate(
                [
                    (row_overlap[:, ys] @ pixels @ column_overlap[:, xs].T).ravel()
                    for row_overlap, column_overlap in overlaps
                ]
            )
            covered += parts
            has_largest_part[parts.argmax()] |= parts.max() > 0  # an object may be cropped away
        coverages.append(covered / areas)
        on_object.append(has_largest_part | (coverages[-1] > MIN_OBJECT_COVERAGE))
    return np.concatenate(coverages), np.concatenate(on_object)


def render_pixel_map(views: list[View], values: np.ndarray, height: int, width: int) -> np.ndarray:
    """Spread each of `values` evenly over its token's pixels in `views`.

    The result has the shape [`height`, `width`], and is scaled so that its mean is the sum of `values`.
    """
    pixel_map, start = np.zeros((height, width), dtype="f4"), 0
    for grid in (grid for view in views for grid in view):
        row_overlap, column_overlap = grid.compute_overlaps(height, width)
        grid_values = values[start : start + grid.size].reshape(grid.rows, -1)
        pixel_map += row_overlap.T @ grid_values @ column_overlap / grid.compute_token_area(height, width)
        start += grid.size
    return pixel_map * height * width


@dataclass(frozen=True)
class ProcessedImageInfo:
    """An image's original size, and the image processor's output for it."""

    width: int
    height: int
    token_count: int  # the number of prompt tokens with `image_token_id`
    output: Mapping[str, Any]  # of the image processor
    get_setting: Callable[[str], Any]  # returns an image processor option, with `processor_args` applied
    config: Any  # of the model


Geometry = Callable[[ProcessedImageInfo], list[View]]


def map_merged_patches(image_info: ProcessedImageInfo) -> list[View]:
    """Return Qwen-VL's single grid of merged patches for `image_info`."""
    _, rows, columns = (image_info.output["image_grid_thw"][0] // image_info.get_setting("merge_size")).tolist()
    return [[Grid(rows, columns)]]


def map_padded_patches(image_info: ProcessedImageInfo) -> list[View]:
    """Return Kimi's grid for `image_info`, which extends over the padding on the right and at the bottom."""
    limits = map(image_info.get_setting, ("patch_size", "merge_size", "max_patches"))
    (height, width), padded = compat.navit_resize(
        image_info.height, image_info.width, *limits, image_info.get_setting("size")["max_height"]
    )
    [[grid]] = map_merged_patches(image_info)
    return [[Grid(grid.rows, grid.columns, (0, 0, padded[1] / width, padded[0] / height))]]


def _build_tile_and_thumbnail_views(rows: int, columns: int, view_count: int, token_count: int) -> list[View]:
    side = math.isqrt(token_count // view_count)
    tiled = [build_tile_view(rows, columns, side)] if rows * columns else []
    thumbnail = [[Grid(side, side)]] if view_count > rows * columns else []
    return tiled + thumbnail


def map_idefics_tiles(image_info: ProcessedImageInfo) -> list[View]:
    """Return Idefics3's tiles and thumbnail for `image_info`."""
    rows, columns = int(image_info.output["rows"][0][0]), int(image_info.output["cols"][0][0])
    return _build_tile_and_thumbnail_views(rows, columns, rows * columns + 1, image_info.token_count)


def map_internvl_tiles(image_info: ProcessedImageInfo) -> list[View]:
    """Return InternVL's tiles and thumbnail for `image_info`."""
    view_count, size = int(image_info.output["num_patches"][0]), image_info.get_setting("size")
    tile_count = max(1, view_count - 1)
    columns, rows = compat.get_optimal_tiled_canvas(
        (image_info.height, image_info.width), (size["height"], size["width"]), tile_count, tile_count
    )
    return _build_tile_and_thumbnail_views(rows, columns, view_count, image_info.token_count)


def map_pixtral_rows(image_info: ProcessedImageInfo) -> list[View]:
    """Return Pixtral's single grid for `image_info`."""
    height, width = map(int, image_info.output["image_sizes"][0])
    token_side = math.isqrt(height * width // image_info.token_count)
    return [[Grid(height // token_side, width // token_side)]]


def _compute_patched_fraction(image_info: ProcessedImageInfo) -> float:
    """Return the fraction of a side that whole patches cover. SigLIP's 14 px patches omit 6 of 384 pixels."""
    side, patch = image_info.config.vision_config.image_size, image_info.config.vision_config.patch_size
    return side // patch * patch / side


def map_square_grid(image_info: ProcessedImageInfo) -> list[View]:
    """Return one square grid for `image_info`, over the image stretched, cropped or padded to a square."""
    if "image_sizes" in image_info.output:  # Pixtral checkpoints use LLaVA's class
        return map_pixtral_rows(image_info)
    width = height = 1.0
    if shortest_edge := image_info.get_setting("size").get("shortest_edge"):
        side = (max if image_info.get_setting("do_pad") else min)(image_info.width, image_info.height)
        side *= image_info.output["pixel_values"][0].shape[-1] / shortest_edge
        width, height = side / image_info.width, side / image_info.height
    left, top = (1 - width) / 2, (1 - height) / 2
    patched_fraction = _compute_patched_fraction(image_info)
    box = (left, top, left + width * patched_fraction, top + height * patched_fraction)
    tokens_per_side = math.isqrt(image_info.token_count)
    return [[Grid(tokens_per_side, tokens_per_side, box)]]


def map_any_resolution(image_info: ProcessedImageInfo) -> list[View]:
    """Return LLaVA-NeXT's views for `image_info`: a thumbnail, then the tiles joined and unpadded."""
    vision, size = image_info.config.vision_config, (image_info.height, image_info.width)
    patched_fraction = _compute_patched_fraction(image_info)
    side = vision.image_size // vision.patch_size
    tiled = compat.get_anyres_image_grid_shape(size, image_info.config.image_grid_pinpoints, vision.image_size)
    canvas = (side * tiled[0], side * tiled[1])
    _, rows, columns = compat.unpad_image(torch.empty(0, *canvas), size).shape
    scale = min(canvas[0] / image_info.height, canvas[1] / image_info.width)  # tokens per pixel
    width, height = columns / scale / image_info.width, rows / scale / image_info.height
    if max_tiles := getattr(image_info.config, "vision_aspect_ratio", "").removeprefix("anyres_max_"):
        excess = math.sqrt(rows * columns / (int(max_tiles) * side**2))
        if excess > 1.1:  # OneVision shrinks large grids
            rows, columns = int(rows // excess), int(columns // excess)
    box = ((1 - width) / 2, (1 - height) / 2, (1 + width) / 2, (1 + height) / 2)
    return [[Grid(side, side, (0, 0, patched_fraction, patched_fraction))], [Grid(rows, columns, box, row_ends=True)]]


def map_pan_and_scan(image_info: ProcessedImageInfo) -> list[View]:
    """Return Gemma 3's views for `image_info`: the whole image, then any pan-and-scan crops."""
    crop_count = int(image_info.output["num_crops"][0])
    side = math.isqrt(image_info.token_count // (crop_count + 1))
    strips = (
        build_tile_view(1, crop_count, side)
        if image_info.width >= image_info.height
        else build_tile_view(crop_count, 1, side)
    )
    return [[Grid(side, side)], strips] if crop_count else [[Grid(side, side)]]


def map_pooled_patches(image_info: ProcessedImageInfo) -> list[View]:
    """Return Gemma 4's grid for `image_info`: patches averaged over squares of `pooling_kernel_size`."""
    patch_counts = image_info.output["image_position_ids"][0].amax(dim=0) + 1  # padding has the position -1
    columns, rows = (patch_counts // image_info.get_setting("pooling_kernel_size")).tolist()
    return [[Grid(rows, columns)]]


def map_molmo_crops(image_info: ProcessedImageInfo) -> list[View]:
    """Return Molmo 2's views for `image_info`: a thumbnail, then the overlapping crops joined into one grid."""
    shapes = image_info.output["image_grids"][0].reshape(2, 2).tolist()
    is_patch = image_info.output["image_token_pooling"] >= 0  # [tokens, patches per token]; False on padding
    views = []
    for (rows, columns), flags in zip(shapes, is_patch.split([math.prod(shape) for shape in shapes]), strict=True):
        windows = flags.reshape(rows, columns, *image_info.get_setting("pooling_size"))
        top, bottom = _get_padded_extent(windows.any(dim=(1, 3)).flatten())
        left, right = _get_padded_extent(windows.any(dim=(0, 2)).flatten())
        views.append([Grid(rows, columns, (left, top, right, bottom))])
    return views


def _get_padded_extent(is_patch: torch.Tensor) -> tuple[float, float]:
    """Return the start and end of a padded axis of patches, in fractions of the unpadded length."""
    leading_padding, patch_count = int(is_patch.int().argmax()), int(is_patch.sum())
    return -leading_padding / patch_count, (len(is_patch) - leading_padding) / patch_count
