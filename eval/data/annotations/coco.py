"""COCO's JSON, and its dialects from LVIS, CVAT, Label Studio and Roboflow."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from eval.data.annotations.files import (
    NO_SPLIT,
    SplitLoaders,
    list_candidates,
    list_files,
    locate_images,
    make_single_loader,
    read_json,
)
from eval.data.annotations.objects import AnnotatedImage, Annotation, build_source, parse_size
from eval.data.source import DataSource
from vlm_count.errors import UserError, summarize_exception
from vlm_count.names import normalize_name

Record = dict[str, Any]
SPLIT_PREFIX = "instances_"
CROWD = "questions about a crowd, whose size is not given"
NOT_EXHAUSTIVE = "questions about a category that is not exhaustively annotated"


def find_splits(path: Path, columns: Mapping[str, str]) -> SplitLoaders:
    """Detect COCO files at `path`, in it, or in its `annotations` directory. `columns` are the `--column` overrides."""
    directories = [path / "annotations", path]
    named_files = [
        file for directory in directories for file in list_files(directory, [".json"]) if SPLIT_PREFIX in file.stem
    ]
    by_split = defaultdict(list)
    for file in named_files:
        by_split[_get_split_name(file)].append(file)
    read_file = partial(_read_file, columns=columns)
    if by_split:
        return {split: make_single_loader(files, read_file)[NO_SPLIT] for split, files in by_split.items()}
    files = [file for directory in directories for file in list_candidates(directory, ".json") if _is_coco(file)]
    files = [file for file in files if "annotations" in file.stem] or files
    if len(files) > 1 and all(_is_split_file(file) for file in files):
        return {file.stem: partial(read_file, file) for file in files}
    return make_single_loader(files, read_file)


def _get_split_name(file: Path) -> str:
    return file.stem.rpartition(SPLIT_PREFIX)[2]


def _is_split_file(file: Path) -> bool:
    return any(word in file.stem.lower() for word in ("annotations", "train", "val", "test"))


def _is_coco(file: Path) -> bool:
    try:
        content = json.loads(file.read_bytes())
    except ValueError:  # JSON Lines, or a damaged file for which `read_json` gives the position of the error
        return b'"categories"' in (data := file.read_bytes()) and b'"category_id"' in data and b"}\n{" not in data
    return isinstance(content, dict) and {"images", "annotations"} <= content.keys()


def _read_file(file: Path, columns: Mapping[str, str]) -> DataSource:
    content = read_json(file)
    try:
        records = _map_by_id(content["images"], "image")
        categories = _map_by_id(content["categories"], "category")
        labels = {key: str(category["name"] or "") for key, category in categories.items()}
        by_image = _group_by_image(content["annotations"], records, labels)
        located = locate_images(file, [_get_file_name(record) for record in records.values()], _get_split_name(file))
        images, left_out = [], Counter[str]()
        for (key, record), (file_name, image) in zip(records.items(), located, strict=True):
            counted = [entry for entry in by_image[key] if not _is_set(entry.get("ignore"))]
            left_out["regions marked ignore"] += len(by_image[key]) - len(counted)
            images.append(
                AnnotatedImage(
                    file_name,
                    image,
                    [_parse_annotation(entry, labels) for entry in counted],
                    parse_size(record.get("width"), record.get("height")),
                    _find_uncountable_labels(record, by_image[key], labels),
                    _get_skip_reason(content, record),
                    {
                        name: value
                        for name, value in record.items()
                        if normalize_name(name) == normalize_name(columns.get("group"))
                    },
                    is_checked_for_all_classes="neg_category_ids" not in record,
                )
            )
    except UserError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        problem = f"an entry lacks {error}" if isinstance(error, KeyError) else summarize_exception(error)
        raise UserError(f"{file} is not a valid COCO file: {problem}.") from None
    return build_source(file, images, columns, labels.values(), left_out)


def _map_by_id(entries: list[Record], kind: str) -> dict[str, Record]:
    by_id = {str(entry["id"]): entry for entry in entries}
    if len(by_id) < len(entries):
        raise ValueError(f"one {kind} id is given twice")
    return by_id


def _group_by_image(
    entries: list[Record], images: Mapping[str, Record], labels: Mapping[str, str]
) -> dict[str, list[Record]]:
    """Group `entries` by image id. Annotation ids may restart in each image, but within one must not conflict."""
    by_image: dict[str, list[Record]] = {key: [] for key in images}
    first_entries: dict[tuple[str, str], Record] = {}
    for entry in entries:
        image_id, entry_id = str(entry["image_id"]), entry.get("id")
        if image_id not in images or str(entry["category_id"]) not in labels:
            raise ValueError(f"annotation {entry_id} is of an image or a category that is not listed")
        if entry_id is not None and first_entries.setdefault((image_id, str(entry_id)), entry) != entry:
            raise ValueError(
                f"two different annotations of image {image_id} have the id {entry_id}, so they may be one object or "
                "two. Give each object a unique id"
            )
        by_image[image_id].append(entry)
    return by_image


def _get_file_name(image: Record) -> str:
    """Return the image's path. LVIS gives only a URL, which ends in COCO's directory and file name."""
    if "file_name" not in image and "coco_url" in image:
        return "/".join(image["coco_url"].split("/")[-2:])
    return str(image["file_name"])


def _is_set(flag: Any) -> bool:
    return bool(int(flag or 0))


def _parse_annotation(entry: Record, labels: Mapping[str, str]) -> Annotation:
    label = labels[str(entry["category_id"])]
    key = object() if entry.get("id") is None else str(entry["id"])
    segmentation = None if entry.get("segmentation") == [[]] else entry.get("segmentation")
    if not entry.get("bbox"):
        return Annotation(label, key, None, segmentation)
    try:
        left, top, width, height = map(float, entry["bbox"])
        if math.isfinite(left + top + width + height):
            return Annotation(label, key, [left + width / 2, top + height / 2], segmentation)
    except TypeError, ValueError:
        pass
    error = None if segmentation else f"the bbox {entry['bbox']} is not [x, y, width, height]"
    return Annotation(label, key, None, segmentation, error)


def _is_crowd(entry: Record) -> bool:
    """Return whether `entry` is a crowd. CVAT sets `iscrowd` on each one-object RLE mask, and adds `attributes`."""
    if isinstance(entry.get("segmentation"), dict) and isinstance(attributes := entry.get("attributes"), dict):
        return any(attributes.get(name) in (True, "1", "true") for name in ("iscrowd", "is_crowd"))
    return _is_set(entry.get("iscrowd"))


def _find_uncountable_labels(image: Record, entries: list[Record], labels: Mapping[str, str]) -> dict[str, str]:
    incomplete = [labels[key] for key in map(str, image.get("not_exhaustive_category_ids") or []) if key in labels]
    crowds = [labels[str(entry["category_id"])] for entry in entries if _is_crowd(entry)]
    return dict.fromkeys(incomplete, NOT_EXHAUSTIVE) | dict.fromkeys(crowds, CROWD)


def _get_skip_reason(content: Record, image: Record) -> str | None:
    """Return why the lack of annotations would not imply that `image` has no objects, or None if it would."""
    if "neg_category_ids" in image:  # LVIS checks each image for a few categories only
        absent_ids = set(map(str, image["neg_category_ids"]))
        if any(str(category["id"]) not in absent_ids for category in content["categories"]):
            return "images with no annotation, which were not checked for every category"
    if isinstance(info := content.get("info"), dict) and info.get("contributor") == "Label Studio":
        return "images with no annotation, which may be unfinished Label Studio tasks"
    return None
