"""Convert object annotations to rows: one for each image and each class that is annotated in it."""

import io
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import ExifTags, Image

from eval.data.images import UPRIGHT, ImageHeader, read_image_header
from eval.data.schema import find_roles, normalize_label, rename_role_columns
from eval.data.source import DataSource, ImageAndMask
from vlm_count.errors import UserError, summarize_exception
from vlm_count.images import MAX_PIXELS

COLUMNS = ["file_name", "count", "label", "points"]


@dataclass(frozen=True)
class Annotation:
    """One annotated object."""

    label: str
    key: Hashable  # annotations of one image with equal label and key are the same object
    center: Sequence[float] | None = None  # [x, y] in pixels
    segmentation: Any = None  # as in COCO: polygons or run lengths
    geometry_error: str | None = None  # why no mask can be made; it does not affect the count


@dataclass(frozen=True)
class AnnotatedImage:
    """One image with its objects."""

    file_name: str
    image: bytes | Path
    annotations: list[Annotation]
    size: tuple[int, int] | None = None  # the width and height that the coordinates refer to
    uncountable_labels: Mapping[str, str] = field(default_factory=dict)  # each label's key in `DataSource.left_out`
    skip_reason_if_empty: str | None = None  # set if the lack of annotations does not imply a count of 0
    extra_columns: Mapping[str, Any] = field(default_factory=dict)
    is_checked_for_all_classes: bool = True


@dataclass(frozen=True)
class _Row:
    image: AnnotatedImage
    label: str
    annotations: list[Annotation]


def make_box_annotation(label: str, left: float, top: float, right: float, bottom: float) -> Annotation:
    """Create the annotation of a box of class `label`, with `left`, `top`, `right` and `bottom` in pixels."""
    return Annotation(label, (left, top, right, bottom), [(left + right) / 2, (top + bottom) / 2])


def is_placeholder_box(coordinates: Iterable[float]) -> bool:
    """Return whether `coordinates` are all 0 or all -1, which scripts write for an image that has no objects."""
    return set(coordinates) in ({0}, {-1})


def parse_size(width: Any, height: Any) -> tuple[int, int] | None:
    """Parse an annotation file's `width` and `height`. Return None if either is missing, 0 or not a number."""
    try:
        size = int(float(width)), int(float(height))
    except TypeError, ValueError, OverflowError:
        return None
    return size if min(size) > 0 else None


def build_source(
    path: Path,
    images: Sequence[AnnotatedImage],
    columns: Mapping[str, str],
    classes: Collection[str] = (),
    left_out: Mapping[str, int] | None = None,
) -> DataSource:
    """Build the rows of an annotated dataset.

    Args:
        path: The annotation file or directory, for error messages.
        images: The images with their annotations.
        columns: The `--column` overrides, as {role: column}.
        classes: The classes that the dataset declares, including those that no image has. Without them, labels
            were typed for each object, and those that differ only in spelling are one class.
        left_out: The numbers of items that the reader has skipped, by reason.

    Raises:
        UserError: If an object has no label, or no image has a count.
    """
    for image in images:
        if not all(annotation.label.strip() for annotation in image.annotations):
            raise UserError(f"An object of {image.file_name} in {path} has an empty class name.")
    images = images if classes else _merge_label_spellings(images)
    rows, skipped, unannotated_count = _group_annotations(images)
    skipped.update(left_out or {})
    if not rows:
        reasons = "".join(f" Left out: {count:,} {reason}." for reason, count in (+skipped).items())
        raise UserError(f"{path} has no annotation that can be counted.{reasons}")
    headers = {id(image): read_image_header(image.image) for image in images}
    ignores_exif = any(_uses_stored_coordinates(image, headers[id(image)]) for image in images)

    def get_orientation(image: AnnotatedImage) -> int:
        """Return the rotation to apply. A square or mirrored image's size is no evidence, so other images decide."""
        header = headers[id(image)]
        return header.orientation if header and ignores_exif and image.size == header.stored_size else UPRIGHT

    table = pd.DataFrame(
        [
            (row.image.file_name, len(row.annotations), row.label, _get_points(row, get_orientation(row.image)))
            for row in rows
        ],
        columns=COLUMNS,
    )
    extra_columns = pd.DataFrame([row.image.extra_columns for row in rows], table.index)
    table = table.join(extra_columns.drop(columns=COLUMNS, errors="ignore"))
    roles = find_roles(table.columns, {"question": "", **columns})

    def read_images(positions: np.ndarray) -> Iterator[ImageAndMask]:
        for row in (rows[position] for position in positions):
            header, orientation = headers[id(row.image)], get_orientation(row.image)
            yield row.image.image, None if columns.get("mask") == "" else _make_mask(row, header, orientation)

    return DataSource(
        path.name,
        rename_role_columns(table, roles, columns).assign(file_name=table["file_name"]),
        roles,
        read_images,
        format_row_name=lambda position: f"{rows[position].label} in {rows[position].image.file_name}",
        left_out=dict(+skipped),
        classes=tuple(classes),
        unannotated_image_count=unannotated_count,
        exhaustive_files=frozenset(
            image.file_name
            for image in images
            if image.is_checked_for_all_classes and not image.uncountable_labels and roles.get("label") == "label"
        ),
    )


def _merge_label_spellings(images: Sequence[AnnotatedImage]) -> list[AnnotatedImage]:
    """Give each class its most frequent spelling, since one `Apple` among three `apple` would lower the count."""
    frequencies = Counter(annotation.label for image in images for annotation in image.annotations)
    by_normal_form: dict[str, str] = {}
    unified = {
        label: by_normal_form.setdefault(normalize_label(label), label) for label, _ in frequencies.most_common()
    }
    return [
        replace(image, annotations=[replace(item, label=unified[item.label]) for item in image.annotations])
        for image in images
    ]


def _group_annotations(images: Sequence[AnnotatedImage]) -> tuple[list[_Row], Counter[str], int]:
    """Return the rows, the numbers of skipped items by reason, and the number of images given a count of 0."""
    labels = {annotation.label for image in images for annotation in image.annotations}
    labels |= {label for image in images for label in image.uncountable_labels}
    rows, skipped, unannotated_count = [], Counter[str](), 0
    for image in images:
        distinct = {(annotation.label, annotation.key): annotation for annotation in image.annotations}
        skipped["duplicate annotations"] += len(image.annotations) - len(distinct)
        by_label: dict[str, list[Annotation]] = defaultdict(list)
        for annotation in distinct.values():
            by_label[annotation.label].append(annotation)
        skipped.update(image.uncountable_labels.values())
        rows += [_Row(image, label, by_label[label]) for label in sorted(by_label.keys() - image.uncountable_labels)]
        if by_label or image.uncountable_labels:
            continue
        if image.skip_reason_if_empty or len(labels) != 1:  # with several classes, there is no single class to count
            skipped[image.skip_reason_if_empty or "images with no annotation"] += 1
        else:
            rows += [_Row(image, label, []) for label in labels]
            unannotated_count += 1
    return rows, skipped, unannotated_count


def _uses_stored_coordinates(image: AnnotatedImage, header: ImageHeader | None) -> bool:
    return header is not None and image.size == header.stored_size != header.upright_size


def _is_segmented(row: _Row) -> bool:
    return all(annotation.segmentation for annotation in row.annotations)


def _get_points(row: _Row, orientation: int) -> list[list[float]] | None:
    """Return the centers in the upright image, from which SAM makes a mask, or None if the row is segmented."""
    centers = [annotation.center for annotation in row.annotations if annotation.center]
    if not row.annotations and row.image.size is None:
        return []  # SAM then makes the empty mask
    if _is_segmented(row) or len(centers) < len(row.annotations):
        return None
    width, height = row.image.size or (0, 0)
    points = []
    for x, y in centers:
        x = width - x if orientation in (2, 3, 7, 8) else x
        y = height - y if orientation in (3, 4, 6, 7) else y
        points.append([y, x] if orientation >= 5 else [x, y])
    return points


def _make_mask(row: _Row, header: ImageHeader | None, orientation: int) -> bytes | UserError | None:
    """Return the row's mask as a PNG file, None if it has no segmentation, or the error for a run that needs it."""
    if message := next(filter(None, (annotation.geometry_error for annotation in row.annotations)), None):
        return UserError(message)
    if row.image.size is None or header is None:
        return None
    width, height = row.image.size
    if row.image.size not in (header.stored_size, header.upright_size) or width * height > MAX_PIXELS:
        actual = "×".join(map(str, header.upright_size))
        return UserError(f"the annotations are for a {width}×{height} image, and the image is {actual}")
    if not _is_segmented(row):
        return None
    try:
        mask = rasterize_segmentations((annotation.segmentation for annotation in row.annotations), height, width)
    except (KeyError, TypeError, ValueError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else summarize_exception(error)
        return UserError(f"the segmentation is invalid: {reason}")
    stream, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation  # `decode_mask` then rotates the mask as its image is rotated
    Image.fromarray(mask.view(np.uint8)).save(stream, "PNG", compress_level=1, exif=exif)  # gray decodes fastest
    return stream.getvalue()


def rasterize_segmentations(segmentations: Iterable[Any], height: int, width: int) -> np.ndarray:
    """Return the union of COCO `segmentations`, polygons or RLE, as a boolean [`height`, `width`] mask."""
    mask = np.zeros((height, width), dtype=bool)
    for segmentation in segmentations:
        if isinstance(segmentation, dict):
            mask |= _decode_rle(segmentation, height, width)
        else:
            for corners in _parse_polygons(segmentation):
                _add_polygon(mask, corners)
    return mask


def _parse_polygons(segmentation: Any) -> list[np.ndarray]:
    """Return the [corners, 2] array of each polygon. Converters also write one polygon without the outer list."""
    is_single = all(isinstance(part, Real) or (len(part) == 2 and isinstance(part[0], Real)) for part in segmentation)
    polygons = []
    for polygon in [segmentation] if is_single else segmentation:
        corners = np.array(polygon, dtype=float).reshape(-1, 2)
        if len(corners) == 2:  # a rectangle's opposite corners
            (left, top), (right, bottom) = corners
            corners = np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
        polygons.append(corners)
    if all(len(corners) < 3 for corners in polygons):
        raise ValueError("its polygon has fewer than two corners")
    return polygons


def _add_polygon(mask: np.ndarray, corners: np.ndarray) -> None:
    """Fill a polygon by the even-odd rule on pixel centres. Pillow would also fill the boundary pixels."""
    if not np.isfinite(corners).all():
        raise ValueError("a polygon's corner is not a number")
    if len(corners) < 3:
        return
    top, bottom = np.clip([np.floor(corners[:, 1].min()), np.ceil(corners[:, 1].max())], 0, len(mask)).astype(int)
    (x0, y0), (x1, y1) = corners.T, np.roll(corners, -1, axis=0).T
    centres = np.arange(top, bottom) + 0.5
    row, edge = np.nonzero((y0 <= centres[:, None]) != (y1 <= centres[:, None]))
    crossings = x0[edge] + (centres[row] - y0[edge]) * (x1 - x0)[edge] / (y1 - y0)[edge]
    flips = np.zeros((bottom - top, mask.shape[1] + 1), dtype=bool)
    np.logical_xor.at(flips, (row, np.clip(np.floor(crossings + 0.5), 0, mask.shape[1]).astype(int)), True)
    mask[top:bottom] |= np.logical_xor.accumulate(flips, axis=1)[:, :-1]


def _decode_rle(encoded: dict[str, Any], height: int, width: int) -> np.ndarray:
    """Decode run lengths, which are column-major and start with the background."""
    runs = _decompress_rle_counts(encoded["counts"]) if isinstance(encoded["counts"], str) else encoded["counts"]
    if list(encoded["size"]) != [height, width] or sum(runs) != height * width:
        raise ValueError(f"its run lengths are not those of a {width}×{height} image")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height).T


def _decompress_rle_counts(text: str) -> list[int]:
    """Decode COCO's compressed counts: per character, five bits of a signed number, and a continuation bit."""
    runs: list[int] = []
    number = bits = 0
    for code in (ord(character) - ord("0") for character in text):
        number, bits = number | (code & 0b11111) << bits, bits + 5  # low bits first
        if not code & 0b100000:
            number -= 1 << bits if code & 0b10000 else 0
            # From the fourth on, a number is the change from the run before the last.
            runs.append(number + (runs[-2] if len(runs) > 2 else 0))
            number = bits = 0
    return runs
