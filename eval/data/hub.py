"""Hub datasets and in-memory `datasets.Dataset` objects, with the registry of public counting benchmarks."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dataset_builder.defaults import MAIN, SPLIT
from eval.config import RowSettings
from eval.data.local import decode_class_labels, select_metadata_columns
from eval.data.schema import find_roles, rename_role_columns
from eval.data.selection import select_split
from eval.data.source import DataSource, ImageAndMask, resolve_image_cell
from vlm_count.errors import UserError, create_unknown_name_error, summarize_exception

MIRRORS_WITH_IMAGES = {"allenai/pixmo-count": "kcz358/pixmo-count"}  # for datasets that store only image URLs


@dataclass(frozen=True)
class PublicDataset:
    """The schema of a public benchmark that loads by its Hub id alone."""

    count: str  # `count` and `question` are column names, after nested questions are flattened
    question: str = "question"
    split: str | None = None  # the default, if it is not test
    nested_columns: tuple[str, ...] = ()  # aligned lists with an entry for each question, or one list of records
    image_placeholder: str = ""  # removed from the questions, because the chat template inserts the model's image token
    instruction: str | None = None  # "" if the questions already specify the answer format
    get_layout_ids: Callable[[pd.DataFrame], pd.Series] | None = None  # one id for all variants of an image


def _get_biased_layout_ids(table: pd.DataFrame) -> pd.Series:
    """Strip the size from v1's file names (zebra_768.png), or the question and size from v2's `ID` (...-q1-768)."""
    if "image_path" in table:
        return table["image_path"].str.replace(r"_(px)?(384|768|1152)\b", "", regex=True)
    _require_columns("anvo25/vlms-are-biased", list(table), ("ID",))
    return table["ID"].str.rsplit("-", n=2).str[0]


PUBLIC_DATASETS = {
    "vikhyatk/CountBenchQA": PublicDataset("number"),
    "vikhyatk/tallyqa-test": PublicDataset("answer", nested_columns=("qa",)),
    "kcz358/pixmo-count": PublicDataset("answer", image_placeholder="<image>"),
    "Jayant-Sravan/CountQA": PublicDataset("answers", "questions", nested_columns=("questions", "answers")),
    "anvo25/vlms-are-biased": PublicDataset(
        "ground_truth", "prompt", "main", instruction="", get_layout_ids=_get_biased_layout_ids
    ),
    "XAI/vlmsareblind": PublicDataset("groundtruth", "prompt", "valid", instruction=""),
}


def find_public_dataset(repo_id: str) -> PublicDataset | None:
    """Return the entry of `PUBLIC_DATASETS` for `repo_id`, or None. Hub ids are case-insensitive."""
    if mirror := MIRRORS_WITH_IMAGES.get(repo_id.casefold()):
        raise UserError(f"{repo_id} stores only image URLs. {mirror} is a copy with the images.")
    return next((entry for name, entry in PUBLIC_DATASETS.items() if name.casefold() == repo_id.casefold()), None)


def load_hub_source(repo_id: str, commit: str, settings: RowSettings, entry: PublicDataset | None) -> DataSource:
    """Download one split of a Hub dataset.

    Args:
        repo_id: The dataset's Hub id.
        commit: The revision to load.
        settings: The config, split and column overrides.
        entry: The dataset's entry in `PUBLIC_DATASETS`, or None.
    """
    import datasets

    config = None if settings.config == MAIN else settings.config
    try:
        files = datasets.load_dataset_builder(repo_id, config, revision=commit).config.data_files
        split = _resolve_split(files, settings.split, default=entry.split if entry else None)
        # Naming the files keeps the other splits, often far larger, from being downloaded.
        rows = datasets.load_dataset(
            repo_id,
            config,
            data_files={split: files[split]},
            split=split,
            revision=commit,
            verification_mode="no_checks",
        )
    except (ValueError, datasets.exceptions.DatasetsError) as error:
        raise UserError(f"{repo_id} cannot be loaded: {summarize_exception(error)}") from error
    return (
        _build_public_source(repo_id, rows, settings.columns, entry)
        if entry
        else _build_source(repo_id, rows, settings.columns)
    )


def wrap_in_memory_dataset(settings: RowSettings) -> DataSource:
    """Wrap `settings.dataset`, which is a `datasets.Dataset` or a `DatasetDict`, as a data source."""
    import datasets

    rows, split = settings.dataset, settings.split
    if isinstance(rows, datasets.DatasetDict):
        rows, split = rows[_resolve_split(rows, split)], None
    if not isinstance(rows, datasets.Dataset):
        raise UserError(
            f"`dataset` takes a path, a Hub id, a datasets.Dataset or a DatasetDict, not a {type(rows).__name__}."
        )
    if rows.format["type"] == "custom":
        raise UserError("The dataset's stored rows are read, so its transform would not apply. Apply it with `map`.")
    if settings.config != MAIN:
        raise UserError(f"config={settings.config!r} does not apply: an in-memory dataset has no configs. Omit it.")
    return select_split(_build_source(rows.info.dataset_name or "dataset", rows, settings.columns), split)


def _resolve_split(splits: Mapping[str, Any], requested: str | None, default: str | None = None) -> str:
    split = requested or (next(iter(splits)) if len(splits) == 1 else default or SPLIT)
    if split not in splits:
        raise create_unknown_name_error("split", split, splits)
    return split


def _build_source(name: str, rows: Any, overrides: Mapping[str, str]) -> DataSource:
    roles = find_roles(rows.column_names, overrides)
    table = rename_role_columns(
        _read_metadata(rows, select_metadata_columns(rows.data.schema, roles)), roles, overrides
    )
    return DataSource(name, table, roles, _create_image_reader(rows, roles))


def _build_public_source(name: str, rows: Any, overrides: Mapping[str, str], entry: PublicDataset) -> DataSource:
    scalar_columns = select_metadata_columns(rows.data.schema, {})
    table = _read_metadata(
        rows, [column for column in rows.column_names if column in (*scalar_columns, *entry.nested_columns)]
    )
    table = flatten_questions(name, table, entry.nested_columns) if entry.nested_columns else table
    columns = list(dict.fromkeys([*rows.column_names, *table]))
    column_overrides = {"count": entry.count, "question": entry.question, **overrides}
    _require_columns(name, columns, tuple(column for role, column in column_overrides.items() if role not in overrides))
    roles = find_roles(columns, column_overrides)
    source = DataSource(name, table, roles, _create_image_reader(rows, roles))
    return select_counting_rows(source.expand_rows(rename_role_columns(table, roles, column_overrides)), entry)


def _create_image_reader(rows: Any, roles: Mapping[str, str]) -> Callable[[np.ndarray], Iterator[ImageAndMask]]:
    # Index the dataset itself, because `rows.data` ignores `filter`, `select` and `shuffle`.
    stored = rows.select_columns([roles[role] for role in ("image", "mask") if role in roles]).with_format("arrow")

    def read_images(positions: np.ndarray) -> Iterator[ImageAndMask]:
        for position in positions.tolist():
            [row] = stored[position].to_pylist()
            yield (
                resolve_image_cell(row[roles["image"]], Path()),
                resolve_image_cell(row.get(roles.get("mask")), Path()),
            )

    return read_images


def _read_metadata(rows: Any, columns: list[str]) -> pd.DataFrame:
    stored = rows.select_columns(columns).with_format("arrow")[:]
    return decode_class_labels(stored.replace_schema_metadata(rows.features.arrow_schema.metadata))


def flatten_questions(name: str, table: pd.DataFrame, nested_columns: tuple[str, ...]) -> pd.DataFrame:
    """Expand the `nested_columns` of `table` into one row per question, with the index of the source row.

    `name` identifies the dataset in error messages.
    """
    _require_columns(name, list(table), nested_columns)
    if len(nested_columns) == 1 and all(
        isinstance(cell, dict) for cell in table[nested_columns[0]]
    ):  # records, stored as lists
        lists = pd.DataFrame(table[nested_columns[0]].tolist(), table.index)
        return flatten_questions(name, table.drop(columns=nested_columns[0]).assign(**lists), tuple(lists))
    try:
        rows = table.explode(list(nested_columns)).dropna(subset=list(nested_columns), how="all")
    except ValueError:
        raise UserError(f"In {name}, some row has lists of unequal length in {' and '.join(nested_columns)}.") from None
    if len(nested_columns) == 1:
        rows = rows.drop(columns=nested_columns[0]).assign(**pd.DataFrame(rows[nested_columns[0]].tolist(), rows.index))
    return rows.infer_objects()


def _require_columns(name: str, columns: list[str], required: tuple[str, ...]) -> None:
    if missing := [column for column in required if column and column not in columns]:
        raise UserError(
            f"{name} has changed its schema: it lacks the column {missing[0]!r}, and has {', '.join(columns)}. "
            "--column ROLE=NAME names another."
        )


def select_counting_rows(source: DataSource, entry: PublicDataset) -> DataSource:
    """Keep the rows of `source` that have one integer answer, and apply the settings of `entry`.

    A user cannot correct a public dataset, so its other rows are counted in `left_out` and raise no error.
    """
    table = source.table
    if entry.image_placeholder and "question" in table:
        table = table.assign(question=table["question"].str.replace(entry.image_placeholder, "").str.strip())
    if entry.get_layout_ids and "group" not in source.roles:
        table = table.assign(layout_id=entry.get_layout_ids(table))
    is_count = table["count"].astype("str").str.fullmatch(r"\s*\d{1,9}(\.0)?\s*")
    counts = table[is_count]
    image_hashes = pd.Series([hash(image) for image, _ in source.read_images(counts.index.to_numpy())], counts.index)
    keys = [image_hashes, *([counts["question"]] if "question" in counts else [])]
    is_conflicting = pd.to_numeric(counts["count"]).groupby(keys).transform("nunique") > 1
    left_out = {"whose answer is not a count": (~is_count).sum(), "that the set gives two counts": is_conflicting.sum()}
    return replace(
        source,
        table=counts[~is_conflicting],
        instruction=entry.instruction,
        has_variants=entry.get_layout_ids is not None,
        left_out={f"questions {reason}": int(rows) for reason, rows in left_out.items() if rows},
    )
