"""A dataset as a table of metadata, whose images are read only when needed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dataset_builder.card import Build
from vlm_count.errors import UserError

StoredImage = bytes | Path | None  # an encoded image, or its file
ImageAndMask = tuple[StoredImage, StoredImage | UserError]  # the error says why a row's mask is invalid


@dataclass(frozen=True)
class DataSource:
    """A dataset's metadata table, with a function that reads its images."""

    name: str  # an id or a bare name, never a path
    table: pd.DataFrame  # indexed by position; a column with a role is named for it
    roles: dict[str, str]  # the column that each role was taken from
    read_images: Callable[[np.ndarray], Iterator[ImageAndMask]]  # at ascending positions
    build: Build | None = None
    format_row_name: Callable[[int], str] = lambda position: f"row {position + 1}"  # for error messages
    stamp: object = None  # changes whenever an image does; None if that requires decoding them
    instruction: str | None = None  # overrides the default answer instruction
    has_variants: bool = False  # whether a layout has several images under one condition
    left_out: dict[str, int] = field(default_factory=dict)  # the number of skipped items, by reason
    prompts: dict[str, str] = field(default_factory=dict)  # user-defined templates, by prompt level
    format_description: str | None = None  # the annotation format and the split, if they were detected
    classes: tuple[str, ...] = ()  # those that the annotations declare, which may be absent from this split
    unannotated_image_count: int = 0  # of the images that got a true count of 0 because they have no annotation
    exhaustive_files: frozenset[str] = frozenset()  # the `file_name`s in which a class with no row has a count of 0

    def expand_rows(self, table: pd.DataFrame) -> DataSource:
        """Return a source with the rows of `table`, whose index has ascending, possibly repeated, positions."""
        origins = table.index.to_numpy()

        def read_images(positions: np.ndarray) -> Iterator[ImageAndMask]:
            distinct, repeats = np.unique(origins[positions], return_counts=True)
            for stored, repeat_count in zip(self.read_images(distinct), repeats, strict=True):
                yield from [stored] * repeat_count

        return replace(
            self,
            table=table.reset_index(drop=True),
            read_images=read_images,
            format_row_name=lambda position: self.format_row_name(origins[position]),
            stamp=self.stamp and [self.stamp, origins.tolist()],
        )


def resolve_image_cell(cell: Any, directory: Path) -> StoredImage:
    """Resolve `cell`: a `datasets` image struct, raw bytes, or a file name relative to `directory`."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, str) and cell.strip():
        return directory / cell.strip().replace("\\", "/")
    return cell if isinstance(cell, bytes) else None
