"""LabelMe: a JSON file for each image, with a list of shapes."""

import base64
from collections import defaultdict
from collections.abc import Hashable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from eval.data.annotations.files import (
    NO_SPLIT,
    ImageIndex,
    SplitLoaders,
    list_candidates,
    list_files,
    read_head,
    read_json,
)
from eval.data.annotations.objects import AnnotatedImage, Annotation, build_source, parse_size
from eval.data.source import DataSource
from vlm_count.errors import UserError, summarize_exception

Shape = dict[str, Any]
NON_OBJECT_LABELS = ("__ignore__", "_background_")
NULL_GROUP_IDS = ("", "none", "null", "{}")  # as conversion scripts write a missing `group_id`


def find_splits(path: Path, columns: Mapping[str, str]) -> SplitLoaders:
    """Detect a LabelMe file at `path`, or a directory of them. `columns` are the `--column` overrides."""
    heads = map(read_head, list_candidates(path, ".json"))
    if not any('"imageData"' in head or ('"shapes"' in head and '"shape_type"' in head) for head in heads):
        return {}
    return {NO_SPLIT: partial(_read_files, path.resolve(), columns)}


def _read_files(path: Path, columns: Mapping[str, str]) -> DataSource:
    files = [path] if path.is_file() else list_files(path, [".json"])
    index = ImageIndex(path.parent if path.is_file() else path)
    images = [image for file in files if (image := _read_file(file, index))]
    left_out = {} if path.is_file() else index.count_unannotated(image.image for image in images)
    return build_source(path, images, columns, left_out=left_out)


def _read_file(file: Path, index: ImageIndex) -> AnnotatedImage | None:
    """Return None for a JSON file of another kind."""
    content = read_json(file)
    if not (isinstance(content, dict) and "shapes" in content):
        return None
    try:
        path = index.find_image(file, content.get("imagePath") or "")
        is_embedded = content.get("imageData") and not path.is_file()
        return AnnotatedImage(
            path.name,
            base64.b64decode(content["imageData"]) if is_embedded else path,
            [_parse_object(shapes) for shapes in _group_shapes(content["shapes"])],
            parse_size(content.get("imageWidth"), content.get("imageHeight")),
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        problem = f"a shape lacks {error}" if isinstance(error, KeyError) else summarize_exception(error)
        raise UserError(f"{file} is not a valid LabelMe file: {problem}.") from None


def _group_shapes(shapes: list[Shape]) -> list[list[Shape]]:
    """Group `shapes` into objects. Shapes with the same label and `group_id` are parts of one object."""
    objects: dict[Hashable, list[Shape]] = defaultdict(list)
    for index, shape in enumerate(shapes):
        if shape["label"] not in NON_OBJECT_LABELS:
            group_id = str(shape.get("group_id")).strip()
            objects[index if group_id.lower() in NULL_GROUP_IDS else (shape["label"], group_id)].append(shape)
    return list(objects.values())


def _parse_object(shapes: list[Shape]) -> Annotation:
    label, key = str(shapes[0]["label"] or "").strip(), str([shape["points"] for shape in shapes])
    shape_types = [shape.get("shape_type") or "polygon" for shape in shapes]
    try:
        points = np.array(shapes[0]["points"], dtype=float).reshape(-1, 2)
        # A circle is its center and a point on its edge.
        center = points[0] if shape_types[0] == "circle" else (points.min(axis=0) + points.max(axis=0)) / 2
    except IndexError, TypeError, ValueError:
        center = np.array([np.nan])
    if not np.isfinite(center).all():
        return Annotation(label, object(), geometry_error=f"the points {key[:60]} are not [[x, y], ...]")
    polygons = [shape["points"] for shape in shapes] if set(shape_types) == {"polygon"} else None
    return Annotation(label, key, center.tolist(), polygons)
