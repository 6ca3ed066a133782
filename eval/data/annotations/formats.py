"""The registry of annotation formats, with format and split detection."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from dataset_builder.defaults import SPLIT
from eval.data.annotations import box_csv, coco, conversations, labelme, vlmevalkit, voc, yolo
from eval.data.annotations.files import NO_SPLIT, SplitLoaders, list_subdirectories
from eval.data.selection import select_split
from eval.data.source import DataSource
from vlm_count.errors import UserError
from vlm_count.names import find_name, normalize_name

# In order of precedence, for a directory that has the same labels in several formats.
FORMATS: dict[str, Callable[[Path, Mapping[str, str]], SplitLoaders]] = {
    "COCO": coco.find_splits,
    "Pascal VOC": voc.find_splits,
    "LabelMe": labelme.find_splits,
    "CSV of boxes": box_csv.find_splits,
    "conversations": conversations.find_splits,
    "VLMEvalKit": vlmevalkit.find_splits,
    "YOLO": yolo.find_splits,
}
MAX_SEARCH_DEPTH = 2  # as for VOCdevkit/VOC2012 inside a download's directory


def open_annotations(path: Path, split: str | None, columns: Mapping[str, str]) -> DataSource | None:
    """Open the annotations at or below `path`.

    Args:
        path: An annotation file, or a directory.
        split: The split's name. None selects `test`, the only split, or else the validation split.
        columns: The `--column` overrides, as {role: column}.

    Returns:
        The dataset, or None if `path` is in none of `FORMATS`.

    Raises:
        UserError: If the annotations are invalid, or `path` holds several datasets, or `split` is not among them.
    """
    if not (detected := _detect_format(path, columns, MAX_SEARCH_DEPTH)):
        return None
    format_name, loaders = detected
    name = _select_split(path, loaders, split)
    description = f"{format_name}, split {name}" if name else format_name
    source = replace(loaders[name](), name=path.resolve().name, format_description=description)
    if name == NO_SPLIT and split:
        if "split" not in source.table:
            raise UserError(f"{path} is one split already. Leave out --split.")
        return select_split(source, split)
    return source


def _detect_format(path: Path, columns: Mapping[str, str], depth: int) -> tuple[str, SplitLoaders] | None:
    for format_name, find_splits in FORMATS.items():
        if loaders := find_splits(path, columns):
            return format_name, loaders
    subdirectories = list_subdirectories(path) if depth else []
    detected = {child.name: result for child in subdirectories if (result := _detect_format(child, columns, depth - 1))}
    if not detected:
        return None
    format_names = {format_name for format_name, _ in detected.values()}
    if len(format_names) == 1 and all(list(loaders) == [NO_SPLIT] for _, loaders in detected.values()):
        return format_names.pop(), {name: loaders[NO_SPLIT] for name, (_, loaders) in detected.items()}
    if len(detected) > 1:
        listed = ", ".join(f"{name} ({format_name})" for name, (format_name, _) in detected.items())
        raise UserError(f"{path} holds several datasets. Pass one of its subdirectories as --dataset: {listed}.")
    return next(iter(detected.values()))


def _select_split(path: Path, loaders: SplitLoaders, split: str | None) -> str:
    if NO_SPLIT in loaders:
        return NO_SPLIT
    if split:
        matches = _match_splits(split, loaders)
        return matches[0] if len(matches) == 1 else find_name("split", split, loaders)
    for candidates in (_match_splits(SPLIT, loaders), list(loaders), _match_splits("val", loaders)):
        if len(candidates) == 1:
            return candidates[0]
    raise UserError(f"{path} has no {SPLIT} split. Choose one with --split: {', '.join(loaders)}.")


def _match_splits(split: str, loaders: SplitLoaders) -> list[str]:
    """Return the splits with that name or else with that prefix, so that `val` finds `valid` and `val2017`."""
    exact = [name for name in loaders if normalize_name(name) == normalize_name(split)]
    return exact or [name for name in loaders if normalize_name(name).startswith(normalize_name(split))]
