"""Pascal VOC: an XML file for each image, as labelImg, CVAT and Roboflow also save it."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from eval.data.annotations.files import (
    NO_SPLIT,
    ImageIndex,
    SplitLoaders,
    find_subdirectory,
    list_candidates,
    list_files,
    read_head,
    read_lines,
)
from eval.data.annotations.objects import (
    AnnotatedImage,
    Annotation,
    build_source,
    is_placeholder_box,
    make_box_annotation,
    parse_size,
)
from eval.data.source import DataSource
from vlm_count.errors import UserError


def find_splits(path: Path, columns: Mapping[str, str]) -> SplitLoaders:
    """Detect VOC files in `path` or in its `Annotations` subdirectory. `columns` are the `--column` overrides."""
    path = path.resolve()
    location = find_subdirectory(path.parent if path.name == "JPEGImages" else path, "Annotations") or path
    if not any(_is_voc(file) for file in list_candidates(location, ".xml")):
        return {}
    if location.is_file():
        return {NO_SPLIT: partial(_read_files, location.parent, [location], columns)}
    # Files such as cat_train.txt belong to the classification task, and have a second column.
    split_files = [
        file
        for file in list_files(location.parent / "ImageSets" / "Main", [".txt"])
        if (lines := [line for line in read_lines(file) if line]) and lines[0].split()[1:] not in (["1"], ["0"], ["-1"])
    ]
    loaders: SplitLoaders = {file.stem: partial(_read_split, location, file, columns) for file in split_files}
    return loaders or {NO_SPLIT: partial(_read_files, location, None, columns)}


def _is_voc(file: Path) -> bool:
    return any(tag in read_head(file) for tag in ("<annotation>", "<annotation "))


def _read_split(directory: Path, split_file: Path, columns: Mapping[str, str]) -> DataSource:
    files = [directory / f"{name}.xml" for name in dict.fromkeys(read_lines(split_file)) if name]
    if missing := [file for file in files if not file.is_file()]:
        raise UserError(f"{split_file} lists {missing[0].stem}, but there is no file {missing[0]}.")
    return _read_files(directory, files, columns)


def _read_files(directory: Path, files: list[Path] | None, columns: Mapping[str, str]) -> DataSource:
    """Read `files`, or all XML files of `directory` if it is None."""
    index = ImageIndex(directory)
    images = [_read_file(file, index) for file in files or list_files(directory, [".xml"])]
    left_out = {} if files else index.count_unannotated(image.image for image in images)
    return build_source(directory, images, columns, left_out=left_out)


def _read_file(file: Path, index: ImageIndex) -> AnnotatedImage:
    try:
        root = ElementTree.parse(file).getroot()
    except (ElementTree.ParseError, ValueError) as error:
        raise UserError(f"{file} is not valid XML: {error}.") from None
    if root.tag != "annotation":
        raise UserError(f"{file} is not a Pascal VOC file: its root element is <{root.tag}>, not <annotation>.")
    image = index.find_image(file, root.findtext("filename", ""))
    size = parse_size(root.findtext("size/width"), root.findtext("size/height"))
    annotations = [annotation for element in root.findall("object") if (annotation := _parse_object(file, element))]
    return AnnotatedImage(image.name, image, annotations, size)


def _parse_object(file: Path, element: ElementTree.Element) -> Annotation | None:
    """Parse an <object>, or return None for a placeholder, or for one that LabelMe's XML flags as deleted.

    A `difficult` or `truncated` object is counted, and its <part> elements are not.
    """
    if element.findtext("deleted", "").strip() == "1":
        return None
    label = element.findtext("name", "").strip()
    try:
        corners = [float(element.findtext(f"bndbox/{name}", "")) for name in ("xmin", "ymin", "xmax", "ymax")]
    except ValueError:
        corners = [math.nan]
    if not math.isfinite(sum(corners)):
        return Annotation(label, element, geometry_error=f"an <object> of {file.name} has no valid <bndbox>")
    return None if is_placeholder_box(corners) else make_box_annotation(label, *corners)
