"""Resolve `--dataset` to a data source, and load its selected rows as a fingerprinted sample set."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from dataset_builder.card import Build, download_builds, read_all_builds, read_builds
from dataset_builder.configs import CONFIGS
from dataset_builder.defaults import DEFAULT_DIRECTORY, DEFAULT_SEED, MAIN, SPLIT, WORK_DIRECTORY
from eval.config import RowSettings
from eval.data import local
from eval.data.annotations.formats import open_annotations
from eval.data.digests import compute_image_digests
from eval.data.hub import find_public_dataset, load_hub_source, wrap_in_memory_dataset
from eval.data.local import load_parquet_source
from eval.data.prompts import expand_prompts, read_prompts, render_questions
from eval.data.schema import parse_points, raise_row_errors, rename_classes, standardize_table, translate_label_filters
from eval.data.selection import (
    assign_groups,
    filter_rows,
    is_crossed,
    merge_linked_ids,
    sample_across_groups,
    sample_crossed_design,
    sample_layouts,
    select_split,
)
from eval.data.source import DataSource, StoredImage
from vlm_count.errors import UserError, create_unknown_name_error
from vlm_count.hashing import compute_digest
from vlm_count.hub import Repo, is_repo_id

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sample:
    """One question about an image, with the mask and points of the objects to count."""

    id: str
    text: str
    mask: StoredImage
    points: list[list[float]] | None


@dataclass(frozen=True)
class SampleSet:
    """The selected rows of a dataset, identified by their content."""

    source: DataSource
    rows: pd.DataFrame  # indexed by position in the source
    points: pd.Series
    image_digests: pd.Series  # a digest of each row's image
    has_masks: bool
    is_complete: bool  # whether these are all of the source's rows
    fingerprint: str  # of the pixels, masks and every column
    image_fingerprint: str  # a fingerprint of the images and their true counts alone
    generated_masks: dict[str, Path] = field(default_factory=dict)  # by row id, for rows without a mask
    mask_model: str | None = None  # the model that produced `generated_masks`
    mask_errors: dict[int, str] = field(default_factory=dict)  # by position; only a run that needs masks raises them
    merged_layout_count: int = 0  # layouts merged into another layout with an identical image

    def select_rows(self, row_mask: pd.Series) -> SampleSet:
        """Return the subset where the boolean `row_mask` is true. The fingerprints stay those of the full set."""
        return replace(
            self, rows=self.rows[row_mask], points=self.points[row_mask], image_digests=self.image_digests[row_mask]
        )

    def iter_by_image(self, row_mask: pd.Series) -> Iterator[tuple[bytes | Path, str, list[Sample]]]:
        """Yield each distinct image among the rows of `row_mask`, with its digest and its samples."""
        rows, image_digests = self.rows[row_mask], self.image_digests[row_mask]
        row_counts = Counter(image_digests)
        pending: dict[str, list[Sample]] = defaultdict(list)
        columns = (
            rows["id"],
            rows["question"],
            self.points[row_mask],
            image_digests,
            self.source.read_images(rows.index.to_numpy()),
        )
        for position, row_id, text, points, digest, (image, mask) in zip(rows.index, *columns, strict=True):
            if isinstance(mask, UserError) or position in self.mask_errors:
                mask = None
            pending[digest].append(Sample(row_id, text, mask or self.generated_masks.get(row_id), points))
            if image and len(pending[digest]) == row_counts[digest]:
                yield image, digest, pending.pop(digest)


def load_samples(settings: RowSettings) -> SampleSet:
    """Open the dataset of `settings`, and load the rows that pass its filters and its limit."""
    source = open_source(settings)
    return build_sample_set(source, select_source_rows(source, settings), settings.limit)


def open_source(settings: RowSettings) -> DataSource:
    """Open the dataset of `settings`, and apply its class names, groups and prompt templates. No rows are filtered."""
    if settings.prompts is None:
        return _open_with_classes_and_groups(settings)
    if settings.instruction is not None:
        raise UserError(
            "--instruction cannot be combined with --prompts, whose templates are sent word for word. "
            "Put the instruction into the templates."
        )
    prompts = read_prompts(settings.prompts)  # before the dataset, so that a typo is reported without a download
    return expand_prompts(_open_with_classes_and_groups(settings), prompts)


def list_configs(settings: RowSettings) -> list[str]:
    """List the configs of `settings.dataset` if that directory contains designs, or else the built-in configs."""
    builds = read_all_builds(Path(settings.dataset).expanduser()) if isinstance(settings.dataset, str) else []
    built_configs = [build.config for build in builds]
    if set(built_configs) <= set(CONFIGS):
        return list(CONFIGS)
    return list(dict.fromkeys([*(CONFIGS if settings.dataset == DEFAULT_DIRECTORY else ()), *built_configs]))


def select_source_rows(source: DataSource, settings: RowSettings) -> pd.DataFrame:
    """Return the rows of `source` that pass the filters of `settings`, with their final questions."""
    if source.build and source.build.config == "anchor" and settings.instruction is not None:
        raise UserError(
            "The anchor config varies the instruction, so it cannot take --instruction. Leave that option out."
        )
    filters = translate_label_filters(settings.filters, settings.class_names)
    rows = filter_rows(standardize_table(source, settings.instruction), filters)
    return render_questions(source, rows) if source.prompts else rows


def build_sample_set(source: DataSource, rows: pd.DataFrame, limit: int | None = None) -> SampleSet:
    """Validate and fingerprint the `rows` of `source`, sampled down to at most `limit` images."""
    digests = None
    if "image_id" not in rows:  # identify images by their pixels
        digests = compute_image_digests(source, rows)
        image_ids = digests["image"].str[:16]
        rows = rows.assign(image_id=image_ids, layout_id=rows["layout_id"].fillna(image_ids))
        _check_consistent_counts(source, rows, digests["image"])
    if limit:
        rows = _sample_rows(source, rows, limit)
    if digests is None:
        digests = compute_image_digests(source, rows)
        _check_consistent_counts(source, rows, digests["image"])
    digests, points, rows = digests.loc[rows.index], parse_points(source, rows), _convert_to_scalar_columns(rows)
    layout_count = rows["layout_id"].nunique()
    is_built_in_config = source.build is not None and source.build.design is None
    if not is_built_in_config:  # their layouts are part of released fingerprints
        rows = rows.assign(layout_id=merge_linked_ids(rows["layout_id"], digests["image"]))
    content = rows.join(digests[["image", "mask"]]).sort_index(axis="columns").to_csv(index=False, lineterminator="\n")
    return SampleSet(
        source=source,
        rows=rows,
        points=points,
        image_digests=digests["image"],
        has_masks=bool((digests["mask"] != "").all()),
        is_complete=len(rows) == len(source.table),
        fingerprint=compute_digest([content, list(filter(None, points))])[:16],
        image_fingerprint=compute_digest(
            sorted(set(zip(rows["image_id"], digests["image"], rows["count"].tolist(), strict=True)))
        )[:16],
        mask_errors=digests["mask_error"][digests["mask_error"] != ""].to_dict(),
        merged_layout_count=layout_count - rows["layout_id"].nunique(),
    )


def _open_with_classes_and_groups(settings: RowSettings) -> DataSource:
    """Open the dataset, and apply the user's class names and groups."""
    source = rename_classes(_resolve_source(settings), settings.class_names, has_prompts=settings.prompts is not None)
    return assign_groups(source, settings.group_pattern)


def _resolve_source(settings: RowSettings) -> DataSource:
    if not isinstance(settings.dataset, str):
        return wrap_in_memory_dataset(settings)
    dataset, config = settings.dataset, settings.config
    path = Path(dataset).expanduser()
    if dataset == DEFAULT_DIRECTORY and config not in read_builds(path, settings.split or SPLIT):
        _build_default_dataset(path, config, settings.split or SPLIT)
    if builds := read_all_builds(path):
        build = _select_build(builds, settings)
        return load_parquet_source(path.resolve().name, path / build.data_file, settings.columns, build)
    if (path / WORK_DIRECTORY).is_dir():
        raise UserError(f"The build in {path} is unfinished. Run the dataset builder on it again.")
    if path.exists():
        return _load_local_source(path, settings)
    if not is_repo_id(dataset):
        raise UserError(f"There is no dataset at {dataset}, and it is not a Hub id of the form OWNER/NAME.")
    entry, repo = find_public_dataset(dataset), Repo(dataset)
    listing = repo.list_files()
    if builds := download_builds(repo, listing):
        build = _select_build(builds, settings)
        return load_parquet_source(
            dataset, repo.download_file(build.data_file, listing.commit), settings.columns, build
        )
    return load_hub_source(dataset, listing.commit, settings, entry)


def _build_default_dataset(directory: Path, config: str, split: str) -> None:
    from dataset_builder.build import build_dataset

    # Reuse the directory's seed, so that a config added to a private dataset is private too.
    seed = next((build.seed for build in read_all_builds(directory) if build.seed is not None), DEFAULT_SEED)
    logger.info(f"Building {config} in ./{directory}")
    build_dataset(directory, [config], seed, splits=split)


def _select_build(builds: list[Build], settings: RowSettings) -> Build:
    configs = list(dict.fromkeys(build.config for build in builds))
    config = configs[0] if len(configs) == 1 and "config" not in settings.model_fields_set else settings.config
    splits = {build.split: build for build in builds if build.config == config}
    if not splits:
        raise create_unknown_name_error("config", config, configs)
    if (split := settings.split or SPLIT) not in splits:
        raise create_unknown_name_error("split", split, splits)
    return splits[split]


def _load_local_source(path: Path, settings: RowSettings) -> DataSource:
    if settings.config != MAIN:
        raise UserError(f"--config {settings.config} does not apply: {path} has no configs. Leave out --config.")
    if (path / local.FSC_ANNOTATIONS).is_file():
        return local.load_fsc147_source(path, settings.split or SPLIT)
    if path.suffix.lower() == ".parquet" and path.is_file():
        return select_split(load_parquet_source(path.name, path, settings.columns), settings.split)
    if not local.has_metadata(path) and (source := open_annotations(path, settings.split, settings.columns)):
        return source
    return local.load_directory_source(path, settings.split, settings.columns)


def _sample_rows(source: DataSource, rows: pd.DataFrame, limit: int) -> pd.DataFrame:
    if "group" in source.roles and len(rows[["factor", "level"]].drop_duplicates()) == 1:
        return sample_across_groups(rows, limit)
    crossed = source.build or (is_crossed(rows) and not source.has_variants)
    return sample_crossed_design(rows, limit) if crossed else sample_layouts(rows, limit)


def _check_consistent_counts(source: DataSource, rows: pd.DataFrame, image_digests: pd.Series) -> None:
    first = rows[["count"]].assign(row=rows.index).groupby([image_digests, rows["question"]]).transform("first")
    hint = ". A prompt tells them apart with {label} or {question}" if source.prompts else ""
    errors = {
        row: f"its count is {rows['count'][row]}, but {source.format_row_name(first['row'][row])} has the same image "
        f"and question, and the count {first['count'][row]}{hint}"
        for row in rows.index[rows["count"] != first["count"]]
    }
    raise_row_errors(source, errors)


def _convert_to_scalar_columns(rows: pd.DataFrame) -> pd.DataFrame:
    """Drop the `points` column, and convert columns of mixed types to strings."""
    rows = rows.drop(columns="points", errors="ignore")
    return rows.astype({name: "str" for name in rows if rows[name].dtype == object})
