"""Counting the points or boxes with which a reply locates objects."""

import json
import re
from dataclasses import dataclass
from typing import Any

from eval.scoring.markup import POINTING_TAG

_COORDINATE = r"\d+(?:\.\d+)?"
_CORNER = rf"\( ?{_COORDINATE}, ?{_COORDINATE} ?\)"
_JSON_SIZES = {"point_2d": 2, "point": 2, "bbox_2d": 4, "box_2d": 4, "bbox": 4}
_JSON_KEY = re.compile(rf"[\"'](?:{'|'.join(_JSON_SIZES)})[\"']\s*:\s*\[")
_FLAT_OBJECT = re.compile(r"\{[^{}]*\}")
_POINT_TAG = re.compile(r"<points?\s([^<>]*)(?:(?<=/)>|>([^<>]*)</points?>)")
_BOX_TAG = re.compile(
    r"(?:<\|object_ref_start\|>|<ref>)(?P<label>[^<>]*)(?:<\|object_ref_end\|>|</ref>)"
    r"|(?:<\|box_start\|>|<box>)(?P<corners>[^<>]*)(?:<\|box_end\|>|</box>)"
)
_UNFINISHED_TAG = re.compile(r"<[|a-z_]*$")


@dataclass(frozen=True)
class ReplyShape:
    """One point or box of a reply."""

    coordinates: tuple[float, ...]
    label: str


Annotations = list[ReplyShape | None]  # None for one that is malformed


@dataclass(frozen=True)
class Pointing:
    """A reply's prose, and the number of its points or boxes if that is unambiguous."""

    prose: str  # the reply without its points and boxes
    count: int | None


def split_pointing(text: str) -> Pointing:
    """Separate the points and boxes in `text` from its prose, and count them."""
    text, points = _extract_point_tags(text)
    text, boxes = _extract_box_tags(text)
    text, json_annotations = _extract_json(text)
    for opening in (POINTING_TAG, _JSON_KEY, _UNFINISHED_TAG):
        if unfinished := opening.search(text):
            return Pointing(_strip_partial_list(text[: unfinished.start() + 1]), None)
    forms = [annotations for annotations in (points, boxes, json_annotations) if annotations]
    return Pointing(text, _count_annotations(forms[0]) if len(forms) == 1 else None)


def _count_annotations(annotations: Annotations) -> int | None:
    valid = [annotation for annotation in annotations if annotation]
    # An annotation is malformed, or the model repeats itself.
    if len({annotation.coordinates for annotation in valid}) < len(annotations):
        return None
    labels = {annotation.label.lower().strip().rstrip("0123456789 _#") for annotation in valid}
    if len(labels) > 1:  # the requested class is unknown here
        return None
    label = labels.pop()
    one_box_for_many = len(valid) == 1 and len(valid[0].coordinates) == 4 and re.search(r"[^su]s\b", label)
    return None if one_box_for_many or label[:1].isdigit() else len(valid)


def _extract_point_tags(text: str) -> tuple[str, Annotations]:
    annotations: Annotations = []
    for tag in _POINT_TAG.finditer(text):
        points = _parse_indexed_points(tag[1]) if "coords=" in tag[1] else _parse_named_points(tag[1])
        annotations += [ReplyShape(coordinates, tag[2] or "") for coordinates in points] or [None]
    return _POINT_TAG.sub(" ", text), annotations


def _parse_named_points(attributes: str) -> list[tuple[float, ...]]:
    """Parse the Molmo 1 and Qwen format: `x="1" y="2"`, or `x1="1" y1="2" x2=…`."""
    names = re.findall(r"\b([xy]\d*)=", attributes)
    values = [float(value) for value in re.findall(rf"\b[xy]\d*=[\"'] ?({_COORDINATE})[\"']", attributes)]
    numbered = [f"{axis}{number}" for number in range(1, len(names) // 2 + 1) for axis in "xy"]
    if len(values) != len(names) or names not in (["x", "y"], numbered):
        return []
    return list(zip(values[::2], values[1::2], strict=True))


def _parse_indexed_points(attributes: str) -> list[tuple[float, ...]]:
    """Parse the Molmo 2 format: the image's index, then each point's index, x and y."""
    coords = re.search(r"\bcoords=\"([\d. ]*)\"", attributes)
    fields = coords[1].split()[1:] if coords else []
    if len(fields) % 3 or not all(re.fullmatch(_COORDINATE, field) for field in fields):
        return []
    if fields[::3] != [str(number) for number in range(1, len(fields) // 3 + 1)]:
        return []
    return [(float(x), float(y)) for x, y in zip(fields[1::3], fields[2::3], strict=True)]


def _extract_box_tags(text: str) -> tuple[str, Annotations]:
    annotations: Annotations = []
    label = ""
    for tag in _BOX_TAG.finditer(text):
        if tag["label"] is not None:
            label = tag["label"]
        elif re.fullmatch(rf"{_CORNER}, ?{_CORNER}", tag["corners"].strip()):
            annotations.append(ReplyShape(tuple(map(float, re.findall(_COORDINATE, tag["corners"]))), label))
        else:
            annotations.append(None)
    return _BOX_TAG.sub(lambda tag: f" {tag['label'] or ''} ", text), annotations


def _extract_json(text: str) -> tuple[str, Annotations]:
    objects = [match for match in _FLAT_OBJECT.finditer(text) if _JSON_KEY.search(match[0])]
    if not objects:
        return text, []
    start, end = objects[0].start(), objects[-1].end()
    before, after = text[:start].rstrip(), text[end:].lstrip()
    prose = f"{before.removesuffix('[')}\n{after.removeprefix(']')}"
    is_complete = (
        before.endswith("[") == after.startswith("]") and not before.endswith(",") and after[:1] not in (",", "{")
    )
    try:
        items = json.loads(f"[{text[start:end]}]")
    except ValueError, RecursionError:
        items = [None]
    return (
        (prose, [_parse_json_annotation(item) for item in items])
        if is_complete
        else (_strip_partial_list(before), [None])
    )


def _parse_json_annotation(item: Any) -> ReplyShape | None:
    # An object with a count of its own stands for more than one thing.
    if not isinstance(item, dict) or any(re.search("count|total|num|answer", key.lower()) for key in item):
        return None
    for key, size in _JSON_SIZES.items():
        coordinates = item.get(key)
        if (
            isinstance(coordinates, list)
            and len(coordinates) == size
            and all(isinstance(value, int | float) for value in coordinates)
        ):
            return ReplyShape(tuple(coordinates), str(item.get("label", "")))
    return None


def _strip_partial_list(text: str) -> str:
    """Return the prose that precedes a malformed list, without the start of the list."""
    return re.split(r"\[\s*\{|\{\s*[\"']", text, maxsplit=1)[0]
