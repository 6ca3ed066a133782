"""YOLO: a text file for each image, with a line for each object."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from eval.data.annotations.files import (
    IMAGE_SUFFIXES,
    NO_SPLIT,
    SplitLoaders,
    find_subdirectory,
    list_candidates,
    list_files,
    list_subdirectories,
    normalize_path,
    read_head,
    read_lines,
)
from eval.data.annotations.objects import AnnotatedImage, Annotation, build_source, is_placeholder_box
from eval.data.images import read_image_header
from eval.data.source import DataSource
from vlm_count.errors import UserError
from vlm_count.names import as_list
from vlm_count.yaml_files import read_yaml

CONFIG_SPLITS = ("train", "val", "test")
CLASS_FILES = ("classes.txt", "labels.txt", "obj.names", "classes.names", "_darknet.labels")
MAX_ROOT_DISTANCE = 2  # from ROOT/images/SPLIT or ROOT/SPLIT/images up to ROOT
SPLIT_NAME = re.compile(r"(train|val|test).*", re.IGNORECASE)


def find_splits(path: Path, columns: Mapping[str, str]) -> SplitLoaders:
    """Detect a `data.yaml`, or a directory of images or labels, at `path`. `columns` are the `--column` overrides."""
    path = path.absolute()
    config_file = _find_config(path)
    splits = _list_config_splits(config_file) if config_file else {}
    if not splits and (path.is_dir() or config_file):
        splits = _list_directory_splits(path if path.is_dir() else path.parent)
    if len(splits) > 1 and len(set(map(tuple, splits.values()))) == 1:  # `train` and `val` name the same images
        splits = {NO_SPLIT: next(iter(splits.values()))}
    return {split: partial(_read_split, path, images, config_file, columns) for split, images in splits.items()}


def _find_config(path: Path) -> Path | None:
    files = [
        file
        for file in list_candidates(path, ".yaml", ".yml")
        if re.search(r"(^|[\r\n])(names|nc)\s*:", read_head(file))
    ]
    files = [file for file in files if file.stem == "data"] or files
    if len(files) > 1:
        raise UserError(f"{path} has both {files[0].name} and {files[1].name}. Pass one of them as --dataset.")
    return files[0] if files else None


def _list_config_splits(config_file: Path) -> dict[str, list[Path]]:
    config, root = read_yaml(config_file), config_file.parent
    roots = [root / normalize_path(config.get("path") or ""), root]
    splits = {}
    for split in CONFIG_SPLITS:
        entries = [entry for entry in as_list(config.get(split) or []) if entry]
        paths = [_resolve_path(entry, roots) for entry in entries]
        if any(path.exists() for path in paths):  # Roboflow also lists splits that it did not export
            splits[split] = [image for path in paths for image in _list_images(path, roots)]
    return _keep_labeled(splits)


def _resolve_path(entry: str, roots: list[Path]) -> Path:
    """Resolve `entry`. Roboflow writes `../train/images` for `train/images`, and absolute paths are often stale."""
    path = normalize_path(entry)
    suffixes = [Path(*path.parts[start:]) for start in range(1, len(path.parts) - 1)]
    relocated = [roots[-1] / suffix for suffix in suffixes]
    as_written = [root / path for root in roots]
    candidates = [*relocated[:1], *as_written] if path.parts[:1] == ("..",) else [*as_written, *relocated]
    return next((candidate for candidate in candidates if candidate.exists()), as_written[-1])


def _list_images(path: Path, roots: list[Path]) -> list[Path]:
    """List the images of `path`, which is a directory, or a text file with an image path on each line."""
    if not path.exists():
        raise UserError(f"The YOLO configuration in {roots[-1]} lists {path}, which does not exist.")
    if path.is_dir():
        return list_files(path, IMAGE_SUFFIXES, recursive=True)
    return [_resolve_path(line, [path.parent, *roots]) for line in read_lines(path) if line]


def _list_directory_splits(directory: Path) -> dict[str, list[Path]]:
    if directory.name.lower() == "labels":
        directory = directory.parent
    elif directory.parent.name.lower() == "labels":
        directory = (find_subdirectory(directory.parent.parent, "images") or directory.parent) / directory.name
    directory = find_subdirectory(directory, "images") or directory
    is_image_tree = "images" in (directory.name.lower(), directory.parent.name.lower())
    subdirectories = [path for path in list_subdirectories(directory) if SPLIT_NAME.fullmatch(path.name)]
    if is_image_tree and subdirectories:
        return _keep_labeled({path.name: list_files(path, IMAGE_SUFFIXES, recursive=True) for path in subdirectories})
    split = directory.name if is_image_tree and SPLIT_NAME.fullmatch(directory.name) else NO_SPLIT
    return _keep_labeled({split: list_files(directory, IMAGE_SUFFIXES, recursive=is_image_tree)})


def _keep_labeled(splits: Mapping[str, list[Path]]) -> dict[str, list[Path]]:
    """Drop the splits without any label file, such as many test splits, because they have no true counts."""
    return {split: images for split, images in splits.items() if any(map(_find_label_file, images))}


def _find_label_file(image: Path) -> Path | None:
    """Find the label file: at the path of `image` with `labels` for the last `images`, or else beside it."""
    beside = image.with_suffix(".txt")
    image_root = next((parent for parent in image.parents if parent.name.lower() == "images"), None)
    candidates = [
        image_root.with_name(name) / beside.relative_to(image_root) for name in ("labels", "Labels") if image_root
    ]
    return next((file for file in (*candidates, beside) if file.is_file()), None)


def _read_split(path: Path, images: list[Path], config_file: Path | None, columns: Mapping[str, str]) -> DataSource:
    label_files = {image: _find_label_file(image) for image in images}
    first_label_file = next(filter(None, label_files.values()))
    directories = first_label_file.parents[: MAX_ROOT_DISTANCE + 1]
    config_file = config_file or _find_parent_config(directories, images[0])
    config = read_yaml(config_file) if config_file else {}
    names = _parse_names(config.get("names")) or _read_class_file(directories)
    image_root = Path(os.path.commonpath(image.parent for image in images))
    # In a training set, an image with no label file is a background. In a labeling tool's directory it is unfinished.
    is_training_set = config_file is not None or all(image.parent != first_label_file.parent for image in images)
    annotated = []
    for image, label_file in label_files.items():
        header = read_image_header(image)
        size = header.upright_size if header else None
        annotations = _read_labels(label_file, names, size or (1, 1), "kpt_shape" in config) if label_file else []
        skip_reason = None if label_file or is_training_set else "images with no annotation file"
        file_name = image.relative_to(image_root).as_posix()
        annotated.append(AnnotatedImage(file_name, image, list(annotations), size, skip_reason_if_empty=skip_reason))
    return build_source(path, annotated, columns, names.values())


def _find_parent_config(directories: Sequence[Path], image: Path) -> Path | None:
    """Find the nearest config in `directories`. A nearer class file overrides one that does not list `image`."""
    for distance, directory in enumerate(directories):
        if config_file := _find_config(directory):
            if not _read_class_file(directories[:distance]):
                return config_file
            listed_images = chain.from_iterable(_list_config_splits(config_file).values())
            return config_file if image.resolve() in map(Path.resolve, listed_images) else None
    return None


def _parse_names(names: Any) -> dict[str, str]:
    """Return class names by index, from the list or mapping of a `data.yaml`."""
    if isinstance(names, list):
        return {str(index): name for index, name in enumerate(names)}
    return names if isinstance(names, dict) else {}


def _read_class_file(directories: Sequence[Path]) -> dict[str, str]:
    files = [directory / name for directory in directories for name in CLASS_FILES]
    file = next((file for file in files if file.is_file()), None)
    lines = [line for line in read_lines(file) if line] if file else []
    if all(line.startswith(f"{index} ") for index, line in enumerate(lines)):
        lines = [line.split(maxsplit=1)[1] for line in lines]
    return _parse_names(lines)


def _read_labels(
    file: Path, names: Mapping[str, str], size: tuple[int, int], has_keypoints: bool
) -> Iterator[Annotation]:
    """Parse each line: a class index, and a box or a polygon in fractions of the upright image's `size`."""
    for line_number, line in enumerate(read_lines(file), start=1):
        if not line:
            continue
        try:
            class_index, *values = map(float, line.split())
        except ValueError:
            class_index, values = math.nan, []
        if len(values) < 4 or not class_index.is_integer() or not math.isfinite(sum(values)):
            raise UserError(f"Line {line_number} of {file} is not a YOLO label, CLASS X Y WIDTH HEIGHT: {line[:60]!r}.")
        if is_placeholder_box(values):
            continue
        index = str(int(class_index))
        if names and index not in names:
            raise UserError(
                f"Line {line_number} of {file} has the class index {index}, but names are given only for "
                f"{', '.join(list(names)[:20])}."
            )
        xs, ys = [value * size[0] for value in values[::2]], [value * size[1] for value in values[1::2]]
        center, segmentation = [xs[0], ys[0]], None
        if len(values) >= 6 and len(values) % 2 == 0 and not has_keypoints:
            center = [(min(xs) + max(xs)) / 2, (min(ys) + max(ys)) / 2]
            segmentation = [list(zip(xs, ys, strict=True))]
        error = f"line {line_number} of {file.name} is not in fractions of the image" if max(values[:4]) > 2 else None
        yield Annotation(names.get(index, index), tuple(values), center, segmentation, error)
