"""Local datasets: CSV and JSON tables, image directories with a metadata file, FSC-147 and parquet files."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from dataset_builder.card import Build
from dataset_builder.defaults import SPLIT
from eval.data.schema import ROLES, find_roles, rename_role_columns
from eval.data.selection import select_split
from eval.data.source import DataSource, ImageAndMask, resolve_image_cell
from vlm_count.errors import UserError, create_unknown_name_error, summarize_exception
from vlm_count.hashing import get_file_stamp
from vlm_count.names import find_name, normalize_name

SEPARATORS = ",;\t|"
SENTINEL_LINE = "vlm-count end"  # appended to the text, so that an unclosed quote includes it in a cell
METADATA_FILES = ("metadata.csv", "metadata.jsonl")
FSC_ANNOTATIONS = "annotation_FSC147_384.json"
READ_BATCH_SIZE = 50


def read_table(file: Path, image_names: Iterable[str]) -> pd.DataFrame:
    """Read the CSV, JSON or JSON Lines `file` into a table that is indexed by 1-based row number.

    `image_names` are the possible names of the image column, which identify a CSV's header row.
    """
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. From a spreadsheet, save it as “CSV UTF-8”.") from None
    is_json = file.suffix.lower() in (".json", ".jsonl")
    table = _read_json(file, text) if is_json else _read_csv(file, text, set(map(normalize_name, image_names)))
    if table.empty:
        raise UserError(f"{file} has no rows.")
    return table


def _read_json(file: Path, text: str) -> pd.DataFrame:
    records = {}
    for row_number, record in (
        _parse_json_array(file, text) if text.lstrip().startswith("[") else _parse_json_lines(file, text)
    ):
        if not isinstance(record, dict):
            raise UserError(f"Row {row_number} of {file} is not a JSON object.")
        records[row_number] = {str(key).strip(): value for key, value in record.items()}
    return pd.DataFrame(list(records.values()), index=list(records))


def _parse_json_array(file: Path, text: str) -> Iterator[tuple[int, object]]:
    try:
        return enumerate(json.loads(text), start=1)
    except ValueError as error:
        raise UserError(f"{file} is not a JSON array: {error}.") from None


def _parse_json_lines(file: Path, text: str) -> Iterator[tuple[int, object]]:
    for row_number, line in enumerate(text.split("\n"), start=1):
        try:
            if line.strip():
                yield row_number, json.loads(line)
        except ValueError:
            raise UserError(
                f"Line {row_number} of {file} is not a JSON object. Give one on each line, or one array of them."
            ) from None


def _read_csv(file: Path, text: str, image_names: set[str]) -> pd.DataFrame:
    """Parse `text`. The header is the first row that, with one of `SEPARATORS`, has an image column and another."""
    for separator in SEPARATORS:
        rows = _iter_csv_rows(file, text, separator)
        for _, header in rows:
            image_column = next(
                (index for index, name in enumerate(header) if normalize_name(name) in image_names), None
            )
            if sum(map(bool, header)) > 1 and image_column is not None:
                return _build_table(file, header, _check_closed_quotes(file, rows, separator, image_column))
    raise UserError(f"{file} has no header row with file_name and count. Name other columns with --column image=NAME.")


def _iter_csv_rows(file: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(f"{text}\n{SENTINEL_LINE}"), delimiter=separator, skipinitialspace=True)
    row_number = 0
    try:
        for row_number, row in enumerate(reader, start=1):
            if row != [SENTINEL_LINE]:
                yield row_number, row
    except csv.Error as error:
        raise UserError(f"Row {row_number + 1} of {file} may open a quote that does not close: {error}.") from None


def _check_closed_quotes(
    file: Path, rows: Iterable[tuple[int, list[str]]], separator: str, image_column: int
) -> Iterator[tuple[int, list[str]]]:
    """Yield `rows`, and reject a stray quote, which validly merges all lines up to the next quote into one cell."""
    suffixes = tuple(Image.registered_extensions())

    def is_data_row(line: str) -> bool:
        cells = line.split(separator)
        return len(cells) > max(1, image_column) and cells[image_column].strip(' "').lower().endswith(suffixes)

    for row_number, row in rows:
        if any(line == SENTINEL_LINE or is_data_row(line) for cell in row for line in cell.split("\n")[1:]):
            raise UserError(f"Row {row_number} of {file} opens a quote that it does not close. Close it, or remove it.")
        yield row_number, row


def _build_table(file: Path, header: list[str], rows: Iterable[tuple[int, list[str]]]) -> pd.DataFrame:
    names = {index: normalize_name(name).replace(" ", "_") for index, name in enumerate(header) if name.strip()}
    if len(set(names.values())) < len(names):
        raise UserError(f"Two columns of {file} have the same name: {', '.join(names.values())}.")
    records = {}
    for row_number, row in rows:
        if any(cell.strip() for cell in row[max(names) + 1 :]):
            raise UserError(
                f"Row {row_number} of {file} has more cells than its header. Quote text that holds the separator."
            )
        record = {names[index]: cell.strip() for index, cell in enumerate(row) if index in names and cell.strip()}
        if record:
            records[row_number] = record
    return pd.DataFrame(list(records.values()), index=list(records), columns=list(names.values()))


def load_directory_source(path: Path, split: str | None, overrides: Mapping[str, str]) -> DataSource:
    """Load a table of image files.

    Args:
        path: The table, or a directory that has a metadata file.
        split: A subdirectory of `path`, or a value of the `split` column. None selects the default.
        overrides: The `--column` overrides, as {role: column}.
    """
    file = path if path.is_file() else _select_metadata_file(path, split)
    table = read_table(file, [overrides["image"]] if overrides.get("image") else ROLES["image"])
    root = path if path.is_dir() else path.parent
    source = _build_source(root, file.parent, table, overrides)
    return select_split(source, split) if file.parent == root else source


def load_fsc147_source(directory: Path, split: str) -> DataSource:
    """Load `split` of the FSC-147 dataset in `directory`."""
    try:
        annotations = json.loads((directory / FSC_ANNOTATIONS).read_bytes())
        splits = json.loads((directory / "Train_Test_Val_FSC_147.json").read_bytes())
        lines = (directory / "ImageClasses_FSC147.txt").read_text(encoding="utf-8-sig").splitlines()
        classes = dict(line.strip().split(maxsplit=1) for line in lines if line.strip())
        rows = [
            (f"images_384_VarV2/{name}", len(annotations[name]["points"]), classes[name], annotations[name]["points"])
            for name in splits.get(split, [])
        ]
    except (ValueError, KeyError) as error:
        raise UserError(
            f"{directory} is not laid out as FSC-147: {type(error).__name__}: {summarize_exception(error)}"
        ) from None
    if split not in splits:
        raise create_unknown_name_error("split", split, splits)
    table = pd.DataFrame(rows, columns=["file_name", "count", "label", "points"], index=range(1, len(rows) + 1))
    return _build_source(directory, directory, table, {})


def _build_source(root: Path, directory: Path, table: pd.DataFrame, overrides: Mapping[str, str]) -> DataSource:
    """Wrap `table`, which is indexed by 1-based row number and has image paths relative to `directory`."""
    roles = find_roles(table.columns, overrides)

    def read_images(positions: np.ndarray) -> Iterator[ImageAndMask]:
        for row in table.loc[positions].to_dict("records"):
            yield (
                resolve_image_cell(row[roles["image"]], directory),
                resolve_image_cell(row.get(roles.get("mask")), directory),
            )

    rows = rename_role_columns(table, roles, overrides).assign(file_name=_extract_file_names(table[roles["image"]]))
    return DataSource(root.resolve().name, rows, roles, read_images, format_row_name="row {}".format)


def _extract_file_names(cells: pd.Series) -> list[str | None]:
    """Return each cell's path. An absolute path is reduced to its name, because results may be published."""
    files = [resolve_image_cell(cell, Path()) for cell in cells]
    return [
        (file.name if file.is_absolute() else file.as_posix()) if isinstance(file, Path) else None for file in files
    ]


def _select_metadata_file(directory: Path, split: str | None) -> Path:
    """Return the metadata file of the subdirectory `split`, or else the one in `directory` itself."""
    if split and (file := _find_metadata_file(directory / split)):
        return file
    if file := _find_metadata_file(directory):
        return file
    splits = {child.name: file for child in sorted(directory.iterdir()) if (file := _find_metadata_file(child))}
    if not splits:
        raise UserError(
            f"{directory} has no metadata.csv or metadata.jsonl, no annotations in a supported format, and the builder "
            "did not make it. If your table or your annotations have another name, pass that file as --dataset."
        )
    return _select_split_file(directory, splits, split)


def _select_split_file(directory: Path, splits: Mapping[str, Path], split: str | None) -> Path:
    if split:
        return splits[find_name("split", split, splits)]
    if SPLIT not in splits and len(splits) > 1:
        raise UserError(f"{directory} has no {SPLIT} split. Choose one with --split: {', '.join(splits)}.")
    return splits.get(SPLIT) or next(iter(splits.values()))


def has_metadata(directory: Path) -> bool:
    """Return whether `directory`, or one of its subdirectories, has one of `METADATA_FILES`."""
    return any(file.name.lower() in METADATA_FILES for file in chain(directory.glob("*"), directory.glob("*/*")))


def _find_metadata_file(directory: Path) -> Path | None:
    files = sorted(file for file in directory.glob("*") if file.name.lower() in METADATA_FILES)
    if len(files) > 1:
        raise UserError(
            f"{directory} has both {files[0].name} and {files[1].name}. Pass the one you mean as --dataset."
        )
    return files[0] if files else None


def load_parquet_source(name: str, path: Path, overrides: Mapping[str, str], build: Build | None = None) -> DataSource:
    """Load a parquet file directly. The `datasets` cache would copy every image, and can serve stale rows.

    Args:
        name: The dataset's public name.
        path: The file.
        overrides: The `--column` overrides, as {role: column}.
        build: The build record, if the dataset builder wrote the file.
    """
    try:
        file = pq.ParquetFile(path)
    except pa.ArrowException as error:
        raise UserError(f"{path} is not a parquet file: {summarize_exception(error)}") from None
    roles = find_roles(file.schema_arrow.names, overrides)
    table = decode_class_labels(file.read(select_metadata_columns(file.schema_arrow, roles)))
    columns = [roles[role] for role in ("image", "mask") if role in roles]

    def read_images(positions: np.ndarray) -> Iterator[ImageAndMask]:
        start = 0
        for group in range(file.num_row_groups):
            end = start + file.metadata.row_group(group).num_rows
            offsets = positions[positions.searchsorted(start) : positions.searchsorted(end)] - start
            for row in _read_row_group(file, group, columns, offsets):
                yield (
                    resolve_image_cell(row[roles["image"]], path.parent),
                    resolve_image_cell(row.get(roles.get("mask")), path.parent),
                )
            start = end

    # A custom file may store only image paths, so its stamp does not cover the images.
    stamp = [get_file_stamp(path), columns] if build else None
    return DataSource(name, rename_role_columns(table, roles, overrides), roles, read_images, build, stamp=stamp)


def select_metadata_columns(schema: pa.Schema, roles: Mapping[str, str]) -> list[str]:
    """Return the columns of `schema` that are scalar, or that have one of `roles` other than image and mask."""
    non_scalar_checks = (pa.types.is_nested, pa.types.is_binary, pa.types.is_large_binary)
    role_columns = [column for role, column in roles.items() if role not in ("image", "mask")]
    return [
        field.name
        for field in schema
        if field.name in role_columns or not any(check(field.type) for check in non_scalar_checks)
    ]


def decode_class_labels(stored: pa.Table) -> pd.DataFrame:
    """Convert `stored` to a DataFrame, with each ClassLabel index replaced by its name from the schema metadata."""
    table = stored.to_pandas(ignore_metadata=True)
    metadata = json.loads((stored.schema.metadata or {}).get(b"huggingface", "{}"))
    for name, feature in metadata.get("info", {}).get("features", {}).items():
        if name in table and isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            table[name] = table[name].map(dict(enumerate(feature["names"])))
    return table


def _read_row_group(file: pq.ParquetFile, group: int, columns: list[str], offsets: np.ndarray) -> Iterator[dict]:
    start = 0
    for batch in file.iter_batches(READ_BATCH_SIZE, [group], columns) if len(offsets) else ():
        yield from batch.take(offsets[(offsets >= start) & (offsets < start + len(batch))] - start).to_pylist()
        start += len(batch)
