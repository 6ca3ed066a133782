"""VLMEvalKit's TSV: a row for each question, with its image in base64."""

import ast
import base64
import string
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import pandas as pd

from eval.data.annotations.answers import NOT_ONE_IMAGE, AnsweredQuestion, build_source
from eval.data.annotations.files import (
    IMAGE_SUFFIXES,
    SplitLoaders,
    list_candidates,
    locate_images,
    make_single_loader,
    read_head,
)
from eval.data.source import DataSource
from vlm_count.errors import UserError, summarize_exception

REQUIRED_COLUMNS = {"index", "question", "answer"}
MAX_INDEX_LENGTH = 64  # a longer `image` cell is an image, and not the `index` of another row
OPTION_COLUMNS = frozenset(string.ascii_lowercase)


def find_splits(path: Path, columns: Mapping[str, str]) -> SplitLoaders:
    """Detect a TSV file with `REQUIRED_COLUMNS` and images, at or in `path`. `columns` are the `--column` overrides."""
    files = [file for file in list_candidates(path, ".tsv") if _is_vlmevalkit(file, columns)]
    return make_single_loader(files, partial(_read_file, columns=columns))


def _is_vlmevalkit(file: Path, columns: Mapping[str, str]) -> bool:
    """Check the header of `file`. A table whose `image` column contains file names is an ordinary table."""
    header, first_row, *_ = [*read_head(file).strip().lower().splitlines(), "", ""]
    names = [name.strip('" ') for name in header.split("\t")]
    if not set(names) >= REQUIRED_COLUMNS or columns.get("image"):
        return False
    if "image" not in names:
        return "image_path" in names
    cell = dict(zip(names, first_row.split("\t"), strict=False)).get("image", "")
    return not cell.strip('" ').endswith(tuple(IMAGE_SUFFIXES))


def _read_file(file: Path, columns: Mapping[str, str]) -> DataSource:
    try:
        table = pd.read_csv(file, sep="\t", dtype=str, keep_default_na=False, encoding="utf-8-sig", index_col=False)
    except ValueError as error:
        raise UserError(f"{file} is not a TSV file in UTF-8: {summarize_exception(error)}") from None
    table = table.rename(columns=lambda name: name.strip().lower()).apply(lambda column: column.str.strip())
    table = table.loc[(table != "").any(axis="columns"), ~table.columns.str.startswith("unnamed:")]
    table["index"] = table["index"].str.removesuffix(".0")  # as pandas writes a column of integers with a gap
    if (is_duplicate := table["index"].duplicated()).any():
        raise UserError(f"Two rows of {file} have the index {table['index'][is_duplicate].iloc[0]!r}.")
    images = _decode_images(file, table) if "image" in table else _locate_images(file, table)
    questions, left_out = [], Counter[str]()
    for row in table.drop(columns="image", errors="ignore").to_dict("records"):
        if (image := images.get(row["index"])) is None:
            left_out[NOT_ONE_IMAGE] += 1
            continue
        # The answer to a multiple-choice question is the letter of the column that holds the right option.
        letter = row["answer"].lower()
        answer = row.get(letter, "") if letter in OPTION_COLUMNS else row["answer"]
        excluded = {"answer", "image_path", *OPTION_COLUMNS}
        extra_columns = {str(name): cell or None for name, cell in row.items() if name not in excluded}
        if row.get("image_path"):
            extra_columns["file_name"] = Path(row["image_path"]).name
        questions.append(AnsweredQuestion(f"index {row['index']}", image, row["question"], answer, extra_columns))
    overrides = {role: name for role, name in columns.items() if (role, name.lower()) != ("count", "answer")}
    return build_source(file, questions, overrides, left_out)


def _get_single_item(file: Path, cell: str) -> str | None:
    """Return the only item of `cell`, which is one value or a Python list, or None if it has none or several."""
    try:
        items = ast.literal_eval(cell) if cell.startswith("[") else [cell]
    except SyntaxError, ValueError:
        raise UserError(f"An image cell of {file} starts with [ but is not a list: {cell[:40]!r}.") from None
    return str(items[0]) if len(items) == 1 and items[0] else None


def _decode_images(file: Path, table: pd.DataFrame) -> dict[str, bytes | Path]:
    cells = dict(zip(table["index"], table["image"], strict=True))
    images: dict[str, bytes | Path] = {}
    for index, cell in cells.items():
        if 0 < len(cell) <= MAX_INDEX_LENGTH:
            cell = cells.get(cell.removesuffix(".0"), "")
            if len(cell) <= MAX_INDEX_LENGTH:
                raise UserError(
                    f"The image of index {index} in {file} is {cells[index]!r}, which is neither base64 nor the index "
                    "of a row that has an image."
                )
        if encoded := _get_single_item(file, cell):
            try:
                images[index] = base64.b64decode(encoded.rpartition("base64,")[2])
            except ValueError as error:
                raise UserError(f"The image of index {index} in {file} is not valid base64: {error}.") from None
    return images


def _locate_images(file: Path, table: pd.DataFrame) -> dict[str, bytes | Path]:
    cells = zip(table["index"], table["image_path"], strict=True)
    names = {index: name for index, cell in cells if (name := _get_single_item(file, cell))}
    located = locate_images(file, list(names.values()), file.stem)
    return {index: path for index, (_, path) in zip(names, located, strict=True)}
