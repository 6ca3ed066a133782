"""A CSV file with a row for each bounding box, as Roboflow, makesense.ai and XML-to-CSV scripts save it."""

import math
import re
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from eval.data.annotations.files import SplitLoaders, list_candidates, locate_images, make_single_loader, read_head
from eval.data.annotations.objects import (
    AnnotatedImage,
    Annotation,
    build_source,
    is_placeholder_box,
    make_box_annotation,
    parse_size,
)
from eval.data.local import read_table
from eval.data.schema import ROLES
from eval.data.source import DataSource
from vlm_count.errors import UserError
from vlm_count.names import find_name

IMAGE_COLUMNS = (*ROLES["image"], "image_name", "image_path", "image_id", "file")
LABEL_COLUMNS = ("class", "label", "class_name", "label_name", "category", "name")
CORNER_COLUMNS = (("xmin", "ymin", "xmax", "ymax"), ("x_min", "y_min", "x_max", "y_max"), ("x1", "y1", "x2", "y2"))
EXTENT_COLUMNS = (("bbox_x", "bbox_y", "bbox_width", "bbox_height"), ("x", "y", "w", "h"))
SIZE_COLUMNS = (("image_width", "image_height"), ("width", "height"))


def find_splits(path: Path, columns: Mapping[str, str]) -> SplitLoaders:
    """Detect a CSV file with box columns and no count, at or in `path`. `columns` are the `--column` overrides."""
    files = [] if columns.get("count") else list(filter(_has_box_header, list_candidates(path, ".csv", ".tsv")))
    read_file = partial(_read_file, columns=columns)
    splits = {match[0].lower(): file for file in files if (match := re.search("(?i)train|val(id)?|test", file.stem))}
    if len(splits) == len(files) > 1:  # such as train_labels.csv and test_labels.csv
        return {split: partial(read_file, file, split=split) for split, file in splits.items()}
    return make_single_loader(files, read_file)


def _has_box_header(file: Path) -> bool:
    for line in read_head(file).lower().splitlines():
        names = {"_".join(cell.strip('" ').split()) for cell in re.split(r"[,;\t|]", line)}
        if _find_columns(names, (*CORNER_COLUMNS, *EXTENT_COLUMNS)):
            return not names & set(ROLES["count"])
    return False


def _find_columns(names: Iterable[str], alternatives: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    return next((columns for columns in alternatives if set(columns) <= set(names)), ())


def _find_column(table: pd.DataFrame, role: str, columns: Mapping[str, str], defaults: Iterable[str]) -> str | None:
    if role in columns:
        return find_name("column", columns[role], table.columns) if columns[role] else None
    return next((name for name in defaults if name in table), None)


def _read_file(file: Path, columns: Mapping[str, str], split: str = "") -> DataSource:
    table = read_table(file, [columns["image"]] if columns.get("image") else IMAGE_COLUMNS)
    image_column = _find_column(table, "image", columns, IMAGE_COLUMNS) or ""
    label_column = _find_column(table, "label", columns, LABEL_COLUMNS)
    box_columns = _find_columns(table.columns, (*CORNER_COLUMNS, *EXTENT_COLUMNS))
    size_columns = _find_columns(table.columns, SIZE_COLUMNS)
    if not (image_column and box_columns):
        raise UserError(f"The header row of {file} lacks an image column, or the columns xmin, ymin, xmax and ymax.")
    if (is_missing := table[image_column].isna()).any():
        raise UserError(f"Row {is_missing.idxmax()} of {file} has no value in the column {image_column!r}.")
    if label_column is None and "label" not in columns:
        unused = [name for name in table if name not in (image_column, *box_columns, *size_columns)]
        if unused:
            raise UserError(
                f"No column of {file} holds the class. Name one with --column label=NAME ({', '.join(unused)}), or "
                "pass --column label= to count all boxes together."
            )
    by_image = table.groupby(image_column, sort=False)
    other_columns = table.drop(columns=[image_column, label_column, *box_columns, *size_columns], errors="ignore")
    image_columns = [name for name in other_columns if by_image[name].nunique().max() <= 1]
    located = locate_images(file, list(table[image_column].unique()), split)
    images = []
    for (_, rows), (file_name, image) in zip(by_image, located, strict=True):
        records = rows.to_dict("index")
        annotations = [
            _parse_box(file, row_number, row, label_column, box_columns) for row_number, row in records.items()
        ]
        first_row = next(iter(records.values()))
        images.append(
            AnnotatedImage(
                file_name,
                image,
                list(filter(None, annotations)),
                parse_size(*(first_row[name] for name in size_columns)) if size_columns else None,
                extra_columns={name: first_row[name] for name in image_columns},
            )
        )
    return build_source(file, images, {role: name for role, name in columns.items() if role not in ("image", "label")})


def _parse_box(
    file: Path, row_number: Any, row: Mapping[Any, Any], label_column: str | None, box_columns: tuple[str, ...]
) -> Annotation | None:
    """Return None for a row with no coordinates or a placeholder box, which lists an image that has no objects."""
    cells = [row[name] for name in box_columns]
    if all(map(pd.isna, cells)):
        return None
    try:
        left, top, right, bottom = (float(str(cell).replace(",", ".")) for cell in cells)
    except ValueError:
        left = top = right = bottom = math.nan
    if not math.isfinite(left + top + right + bottom):
        raise UserError(f"Row {row_number} of {file} has {cells} in {', '.join(box_columns)}, not four numbers.")
    if is_placeholder_box([left, top, right, bottom]):
        return None
    label = row[label_column] if label_column else "objects"
    if pd.isna(label):
        raise UserError(f"Row {row_number} of {file} has no value in the column {label_column!r}.")
    if box_columns in EXTENT_COLUMNS:
        right, bottom = left + right, top + bottom
    return make_box_annotation(label, left, top, right, bottom)
