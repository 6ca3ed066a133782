"""Row selection (`--split`, `--filter`, `--limit`), and the grouping of related images into resampling units."""

import re
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from eval.data.schema import GROUP_COLUMN, raise_row_errors
from eval.data.source import DataSource
from vlm_count.errors import UserError, create_unknown_name_error
from vlm_count.names import find_name, normalize_name

MIN_LAYOUTS_SAMPLED = 5
_RANGE = re.compile(r"(-?\d+(?:\.\d+)?)\s*(?:-|–|\.\.)\s*(-?\d+(?:\.\d+)?)?")


def select_split(source: DataSource, split: str | None) -> DataSource:
    """Keep the rows of `source` whose `split` column equals `split`, or all rows if `split` is None."""
    if not split:
        return source
    if "split" not in map(normalize_name, source.table.columns):
        raise UserError(
            f"{source.name} has no split {split!r}: it has no such subdirectory, and no split column. Omit --split."
        )
    return replace(source, table=filter_rows(source.table, [f"split={split}"]))


def filter_rows(table: pd.DataFrame, filters: list[str]) -> pd.DataFrame:
    """Return the rows of `table` that pass all `filters`, each of the form COLUMN=A,B or COLUMN=1-5."""
    row_mask = np.ones(len(table), dtype=bool)
    for text in filters:
        name, separator, value_list = text.partition("=")
        if not separator or not value_list.strip():
            raise UserError(f"--filter must have the form COLUMN=A,B or COLUMN=1-5, got {text!r}.")
        column = table[find_name("column", name, table.columns)]
        row_mask &= column.isin(_match_values(column, value_list)).to_numpy()
    if not row_mask.any():
        raise UserError(f"No row passes all of: {'; '.join(filters)}. Loosen or remove a --filter.")
    return table[row_mask]


def _match_values(column: pd.Series, value_list: str) -> list[object]:
    values = column.dropna().unique()
    known = {normalize_name(value) for value in values}
    # A value may itself hold commas, as questions do.
    terms = (
        [value_list]
        if normalize_name(value_list) in known
        else [part for part in value_list.split(",") if part.strip()]
    )
    requested = set(map(normalize_name, terms))
    ranges = [_select_in_range(column.name, values, text) for text in terms if normalize_name(text) not in known]
    return [*(value for value in values if normalize_name(value) in requested), *chain(*ranges)]


def _select_in_range(column: object, values: Any, text: str) -> list[object]:
    """Return the `values` in the inclusive range `text`, such as 1-5. A range such as 5- has no upper bound."""
    bounds = _RANGE.fullmatch(text.strip())
    numbers = pd.to_numeric(pd.Series(values).astype("str"), errors="coerce")  # a CSV's cells are text
    if not bounds or numbers.isna().all():
        raise create_unknown_name_error(f"{column} value", text, values)
    low, high = float(bounds[1]), float(bounds[2] or "inf")
    if low > high:
        raise UserError(f"The range {text.strip()} of {column} runs backwards. Write the smaller number first.")
    return list(values[numbers.between(low, high).to_numpy()])


def is_crossed(table: pd.DataFrame) -> bool:
    """Return whether `table` has every layout under every condition."""
    combinations = table[["layout_id", "factor", "level"]].drop_duplicates()
    return len(combinations) == combinations["layout_id"].nunique() * len(
        combinations[["factor", "level"]].drop_duplicates()
    )


def sample_layouts(table: pd.DataFrame, limit: int) -> pd.DataFrame:
    """Select at most `limit` images of `table`, from whole layouts that are spread over the conditions and counts."""
    images = table.drop_duplicates("image_id")
    if len(images) <= limit:
        return table
    layouts = images.sort_values(["factor", "level", "count", "layout_id"])["layout_id"].unique()
    is_selected = images["layout_id"].isin(_sample_evenly(layouts, max(1, limit * len(layouts) // len(images))))
    return table[table["image_id"].isin(images["image_id"][is_selected].head(limit))]


def sample_across_groups(table: pd.DataFrame, limit: int) -> pd.DataFrame:
    """Select at most `limit` images of `table` from as many groups as possible, since groups are independent.

    Every group gives one image before any gives a second. The last, incomplete round is spread over the counts.
    """
    images = table.drop_duplicates("image_id").sort_values("image_id")
    if len(images) <= limit:
        return table
    rounds = images.groupby("layout_id").cumcount()
    last_round = rounds.sort_values().iloc[limit - 1]
    selected = images["image_id"][rounds < last_round]
    candidates = images[rounds == last_round].sort_values(["count", "image_id"])["image_id"].to_numpy()
    return table[table["image_id"].isin([*selected, *_sample_evenly(candidates, limit - len(selected))])]


def sample_crossed_design(table: pd.DataFrame, limit: int) -> pd.DataFrame:
    """Select at most `limit` images of `table`: the same layouts, spread over the counts, in each sampled condition."""
    images = table.drop_duplicates("image_id")
    if len(images) <= limit:
        return table
    conditions = _interleave_conditions(images)
    layouts = images.sort_values(["count", "layout_id"])["layout_id"].unique()
    # Cover every factor before adding layouts, and every layout before adding levels.
    min_layout_count = min(len(layouts), max(min(limit, MIN_LAYOUTS_SAMPLED), limit // images["factor"].nunique()))
    conditions = conditions[: limit // min_layout_count]
    sampled_layouts = _sample_evenly(layouts, min(len(layouts), limit // len(conditions)))
    is_selected = images["layout_id"].isin(sampled_layouts) & pd.MultiIndex.from_frame(
        images[["factor", "level"]]
    ).isin(conditions)
    return table[table["image_id"].isin(images["image_id"][is_selected].head(limit))]


def _sample_evenly(ids: np.ndarray, sample_size: int) -> np.ndarray:
    return ids[((np.arange(sample_size) + 0.5) * len(ids) / sample_size - 0.5).astype(int)]


def _interleave_conditions(images: pd.DataFrame) -> list[tuple[str, str]]:
    """List the (factor, level) pairs in round-robin order over the factors."""
    by_factor = []
    for factor, rows in images.groupby("factor", sort=False):
        levels = list(rows["level"].unique())
        # From the middle, since the first levels (white objects, black background) change a second property.
        by_factor.append([(factor, level) for level in np.roll(levels, -(len(levels) // 2))])
    return [condition for round_conditions in zip_longest(*by_factor) for condition in round_conditions if condition]


def assign_groups(source: DataSource, group_pattern: str | None) -> DataSource:
    """Set `layout_id` to each row's group, from the column with the role `group` or from its file name.

    Args:
        source: The dataset. It is returned as it is if no group is named.
        group_pattern: A regular expression for the part of a file name that the images of a group share.

    Raises:
        UserError: If both ways are used, the dataset is synthetic, or `group_pattern` is invalid or misses a file name.
    """
    if group_pattern is None and "group" not in source.roles:
        return source
    if source.build:
        raise UserError(
            f"{source.name} is synthetic, and its layouts are its groups. Omit --group-pattern and --column group."
        )
    table, roles = source.table, source.roles
    if group_pattern is None:
        cells = table[GROUP_COLUMN].convert_dtypes().astype("str").str.strip()
        table, groups = table.drop(columns=GROUP_COLUMN), cells.mask(cells == "")
    elif "group" in roles:
        raise UserError("--group-pattern and --column group=NAME both name the groups. Pass only one of them.")
    else:
        groups, roles = _match_file_names(source, group_pattern), roles | {"group": f"{group_pattern} in file_name"}
    if layout_column := next((name for name in table if normalize_name(name) == normalize_name("layout_id")), None):
        layouts = table[layout_column].astype("str")
        table = table.rename(columns={layout_column: "source_layout_id"})
        groups = merge_linked_ids(groups.fillna(layouts), layouts)
    return replace(source, table=table.assign(layout_id=groups), roles=roles, has_variants=True)


def _match_file_names(source: DataSource, group_pattern: str) -> pd.Series:
    """Return each row's group. Only a pattern with a slash matches directories, so groups can span splits."""
    try:
        pattern = re.compile(group_pattern)
    except re.PatternError as error:
        raise UserError(f"--group-pattern '{group_pattern}' is not a regular expression: {error}.") from None
    if "file_name" not in source.table or source.table["file_name"].isna().all():
        raise UserError(f"--group-pattern needs file names, and {source.name} has none. Use --column group=NAME.")

    def match_group(file_name: str) -> str:
        name = file_name if "/" in group_pattern else PurePosixPath(file_name).name
        match = pattern.search(name.removesuffix(PurePosixPath(name).suffix)) or pattern.search(name)
        return "/".join(filter(None, match.groups() or [match[0]])) if match else ""

    file_names = source.table["file_name"].astype("str").fillna("")
    groups = file_names.map(match_group)
    unmatched = file_names[groups == ""].drop_duplicates()
    raise_row_errors(
        source, unmatched.map(lambda name: f"--group-pattern '{group_pattern}' does not match {name}").to_dict()
    )
    return groups


def merge_linked_ids(ids: pd.Series, links: pd.Series) -> pd.Series:
    """Merge ids that share a link, directly or through other ids.

    Args:
        ids: Each row's id. A missing one stays missing.
        links: A value for each row, such as a digest of its pixels. A missing one links nothing.

    Returns:
        For each row, the first in sort order of the ids that were merged with the row's id.
    """
    id_codes, names = pd.factorize(ids, sort=True)
    link_codes, distinct_links = pd.factorize(links)
    is_edge = (id_codes >= 0) & (link_codes >= 0)
    node_count = len(names) + len(distinct_links)
    edges = (np.ones(is_edge.sum()), (id_codes[is_edge], len(names) + link_codes[is_edge]))
    _, components = connected_components(coo_array(edges, shape=(node_count, node_count)), directed=False)
    first_names = pd.Series(names, index=names).groupby(components[: len(names)]).transform("first")
    return ids.map(first_names).astype(ids.dtype)
