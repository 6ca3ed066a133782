"""Load a dataset, or a mixture of configs, as training and test examples, with no image or group in both."""

import logging
import random
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd

from dataset_builder.conditions import CONDITIONS, Condition
from dataset_builder.defaults import MAIN, SPLIT, TRAIN
from dataset_builder.questions import FIRST_PROMPT_LEVEL
from eval.analysis.tune.data import (
    CUSTOM_HOLDOUT,
    CUSTOM_TEST,
    DEFAULT_IMAGE_COUNT,
    MIN_LAYOUT_COUNT,
    TRAINED_PROMPT_LEVELS,
    LabelCount,
    TuningData,
    TuningExample,
    build_grid_examples,
)
from eval.config import DATASET_OPTIONS, Settings
from eval.data.loader import SampleSet, build_sample_set, open_source, select_source_rows
from eval.data.near_duplicates import ImageSignature, find_duplicates, select_distinctive_hashes
from eval.data.selection import merge_linked_ids, sample_across_groups
from eval.data.source import DataSource
from eval.interventions.tuning import assign_labels
from vlm_count.errors import UserError, summarize_exception
from vlm_count.hashing import compute_digest
from vlm_count.names import normalize_name, parse_name_list

logger = logging.getLogger(__name__)

HOLDOUT_FRACTION = 1 / 5  # of the groups of a dataset that has no test split
MIN_TEST_IMAGES, MAX_TEST_IMAGES = 30, 150  # the bounds of the default, which is half the training image count


@dataclass(frozen=True)
class SplitPolicy:
    """How many test images and questions are selected. The defaults are those of a gains file."""

    test_limit: int | None = 200  # None derives it from the training image count
    max_questions_per_image: int = 2
    min_holdout_groups: int = 0
    compares_methods: bool = False  # needs test examples of the grid too, and only of the trained labels
    needs_labels: bool = False  # a method learns each label separately, so the grid has one question
    mixes_conditions: bool = False  # a run's sample has few conditions, and can lack all distractors or zero counts
    asks_absent_classes: bool = False  # object annotations have no row for a class that an image lacks

    def get_test_limit(self, image_count: int) -> int:
        """Return the maximum number of test images for `image_count` training images."""
        return self.test_limit or min(max(image_count // 2, MIN_TEST_IMAGES), MAX_TEST_IMAGES)


def load_tuning_data(settings: Settings, policy: SplitPolicy) -> TuningData:
    """Load the dataset of `settings` under `policy`. Several comma-separated configs share `limit` equally."""
    configs, limit = list(dict.fromkeys(parse_name_list(settings.config))), settings.limit or DEFAULT_IMAGE_COUNT
    if len(configs) < 2:
        return _load_config(settings, policy)
    if limit < len(configs):
        raise UserError(f"limit must be at least the number of configs, {len(configs)}, got {limit}.")
    policy = replace(policy, mixes_conditions=True)
    parts = {
        config: _load_config(
            settings.model_copy(update={"config": config, "limit": len(range(index, limit, len(configs)))}), policy
        )
        for index, config in enumerate(configs)
    }
    return TuningData(
        examples=[example for part in parts.values() for example in part.examples],
        description=f"a mixture of {', '.join(configs)}",
        test_examples=[
            replace(example, set_name=f"test split of {config}")
            for config, part in parts.items()
            for example in part.test_examples
        ],
        dataset_name=next((part.dataset_name for part in parts.values() if part.dataset_name), None),
        perceptual_hashes=[image_hash for part in parts.values() for image_hash in part.perceptual_hashes],
        labels={question: label for part in parts.values() for question, label in part.labels.items()},
        linked_groups={group: link for part in parts.values() for group, link in part.linked_groups.items()},
        is_synthetic=all(part.is_synthetic for part in parts.values()),
    )


def _load_config(settings: Settings, policy: SplitPolicy) -> TuningData:
    """Load the dataset that `settings` selects, or build the default training set if no dataset option is set."""
    if any(_differs_from_default(settings, name) for name in (*DATASET_OPTIONS, "filters")):
        return load_custom_data(settings, policy)
    image_count = settings.limit or DEFAULT_IMAGE_COUNT
    prompt_levels = (FIRST_PROMPT_LEVEL,) if policy.needs_labels else TRAINED_PROMPT_LEVELS
    examples = build_grid_examples(image_count, settings.instruction, TRAIN, prompt_levels)
    test_image_count = policy.get_test_limit(image_count) if policy.compares_methods else 0
    test_examples = build_grid_examples(test_image_count, settings.instruction, SPLIT, prompt_levels)
    labels = {
        question: example.annotations[0].label for example in (*examples, *test_examples) for question in example.counts
    }
    return TuningData(examples, f"the train split of {MAIN}", test_examples, labels=labels, is_synthetic=True)


def _differs_from_default(settings: Settings, name: str) -> bool:
    value, default = getattr(settings, name), Settings.model_fields[name].default
    return not isinstance(value, type(default)) or value != default


def load_custom_data(settings: Settings, policy: SplitPolicy) -> TuningData:
    """Select the training examples and the test examples of the dataset in `settings`, under `policy`.

    Raises:
        UserError: If the dataset's test split has a copy of a training image, or shares nearly all groups.
    """
    if normalize_name(settings.split) == SPLIT:
        raise UserError(
            f"A fit is scored on the test split, so the model cannot be tuned on it, got split={settings.split!r}. "
            "Use the train split."
        )
    source, test_source = _open_splits(settings)
    rows = select_source_rows(source, settings)
    if test_source:
        test_rows = select_source_rows(test_source, settings.model_copy(update={"filters": []}))
        rows = _exclude_test_groups(rows, test_rows, source.name)
    else:
        rows, test_rows = _hold_out_groups(build_sample_set(source, rows), rows, policy.min_holdout_groups)
    train = _sample_images(source, rows, settings.limit or DEFAULT_IMAGE_COUNT, policy)
    tests_trained_labels = policy.needs_labels or (policy.compares_methods and not source.build)
    if tests_trained_labels and "label" in train.rows and "label" in test_rows:
        test_rows = test_rows[test_rows["label"].astype("str").isin(train.rows["label"].astype("str"))]
    test = build_sample_set(test_source or source, test_rows) if len(test_rows) else None
    if test and source.build:  # a scene with no object has the same pixels in every layout
        train = train.select_rows(~train.image_digests.isin(test.image_digests))
    if test and test_source and (shared_images := sorted(set(train.image_digests) & set(test.image_digests))):
        raise _build_duplicates_error(train, test, dict(zip(shared_images, shared_images, strict=True)))
    hashes: list[str] = []
    linked_groups: dict[str, str] = {}
    if not source.build:  # the builder's splits have disjoint layouts, and its images are stored losslessly
        train_signatures, test_signatures = _compute_signatures(train), _compute_signatures(test) if test else {}
        duplicates = _find_duplicate_images(test_signatures, train_signatures)
        if test and duplicates and test_source:
            raise _build_duplicates_error(train, test, duplicates)
        if test and duplicates:
            logger.warning(
                f"{len(duplicates)} held-out images duplicate a training image, and are excluded from the test."
            )
            test_rows = test_rows[~test.image_digests.isin(list(duplicates))]
        hashes = select_distinctive_hashes(list(train_signatures.values()), list(test_signatures.values()))
        linked_groups = _link_duplicated_groups(train, train_signatures)
    set_name = CUSTOM_TEST if test_source else CUSTOM_HOLDOUT
    test_limit = policy.get_test_limit(train.image_digests.nunique())
    limited_test = _sample_images(test_source or source, test_rows, test_limit, policy) if len(test_rows) else None
    trained_labels = _map_questions_to_labels(train)
    labels = (_map_questions_to_labels(limited_test) if limited_test else {}) | trained_labels
    select_examples = partial(
        _select_examples,
        labels=labels,
        absent_candidates=trained_labels if policy.asks_absent_classes else {},
        max_questions=policy.max_questions_per_image,
        set_name=set_name,
    )
    return TuningData(
        examples=select_examples(train),
        description=f"{source.name} ({source.build.config})" if source.build else source.name,
        test_examples=select_examples(limited_test) if limited_test else [],
        dataset_name=source.name,
        perceptual_hashes=hashes,
        labels=labels,
        linked_groups=linked_groups,
        is_synthetic=source.build is not None,
    )


def _sample_images(source: DataSource, rows: pd.DataFrame, limit: int, policy: SplitPolicy) -> SampleSet:
    """Select at most `limit` images of the `rows` of `source`, as a run does unless `policy` mixes the conditions."""
    if source.build and policy.mixes_conditions:
        shuffled_rows = rows.assign(image_id=rows["image_id"].map(compute_digest))
        rows = rows.loc[sample_across_groups(shuffled_rows, limit).index]
    return build_sample_set(source, rows, limit)


def _open_splits(settings: Settings) -> tuple[DataSource, DataSource | None]:
    """Return the training split and the test split. A dataset without splits is all training split."""
    test_source, test_error = None, ""
    try:
        test_source = open_source(settings.model_copy(update={"split": SPLIT}))
    except UserError as error:
        test_error = summarize_exception(error)
    try:
        source = open_source(settings.model_copy(update={"split": settings.split or TRAIN}))
    except UserError as error:
        if settings.split:
            raise
        if test_source:
            raise UserError(
                f"This dataset's test split is kept for testing, so tuning needs another. {error}\n"
                "If dataset_builder made it, build it again with --split test --split train."
            ) from None
        return open_source(settings), None
    if not test_source:
        logger.warning(
            f"The test split cannot be opened, so part of the training split is held out. The cause: {test_error}"
        )
    return source, test_source


def _hold_out_groups(samples: SampleSet, rows: pd.DataFrame, min_groups: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Split `rows` by group. Training keeps `MIN_LAYOUT_COUNT` groups, and then the test gets `min_groups` or more."""
    groups = sorted(set(samples.rows["layout_id"]), key=lambda group: compute_digest([SPLIT, str(group)]))
    target_count = max(round(HOLDOUT_FRACTION * len(groups)), min_groups)
    test_group_count = max(0, min(target_count, len(groups) - MIN_LAYOUT_COUNT))
    is_test = samples.rows["layout_id"].isin(groups[:test_group_count])
    return rows[~is_test], rows[is_test]


def _exclude_test_groups(rows: pd.DataFrame, test_rows: pd.DataFrame, dataset_name: str) -> pd.DataFrame:
    """Return the training `rows` whose group is not in the test split. A row without a `layout_id` has no group."""
    is_shared = rows["layout_id"].isin(test_rows["layout_id"].dropna())
    if not is_shared.any():
        return rows
    shared_groups, remaining = sorted(set(rows["layout_id"][is_shared])), rows["layout_id"][~is_shared]
    overlap = (
        f"Train/test overlap: {len(shared_groups)} groups (layout_id) of {dataset_name}, such as "
        f"{shared_groups[0]!r}, are in both the training and the test split."
    )
    if (group_count := remaining.nunique() + remaining.isna().sum()) < MIN_LAYOUT_COUNT:
        raise UserError(
            f"{overlap} That leaves {group_count} groups to train on, and tuning needs {MIN_LAYOUT_COUNT}. Keep each "
            "group in one split, or pass the dataset without splits, so that whole groups are held out."
        )
    logger.warning(f"{overlap} Their {is_shared.sum()} rows are excluded from training.")
    return rows[~is_shared]


def _compute_signatures(samples: SampleSet) -> dict[str, ImageSignature]:
    """Return each distinct image's signature, by pixel digest."""
    images = samples.iter_by_image(samples.image_digests.notna())
    return {pixel_digest: ImageSignature.from_stored(image) for image, pixel_digest, _ in images}


def _find_duplicate_images(test: dict[str, ImageSignature], train: dict[str, ImageSignature]) -> dict[str, str]:
    """Map the pixel digest of each duplicated test image to that of its training image."""
    test_digests, train_digests = list(test), list(train)
    pairs = find_duplicates(list(test.values()), list(train.values()))
    return {test_digests[test_index]: train_digests[train_index] for test_index, train_index in pairs}


def _link_duplicated_groups(samples: SampleSet, signatures: dict[str, ImageSignature]) -> dict[str, str]:
    """Map each group of `samples` to an id that it shares with every group that has a near duplicate of its images."""
    groups = samples.rows["layout_id"].astype("str")
    first_duplicates = samples.image_digests.map(_find_duplicate_images(signatures, signatures))
    links = pd.concat([samples.image_digests, first_duplicates], ignore_index=True)
    linked_ids = merge_linked_ids(pd.concat([groups, groups], ignore_index=True), links)
    return dict(zip(groups, linked_ids[: len(groups)], strict=True))


def _build_duplicates_error(train: SampleSet, test: SampleSet, duplicates: dict[str, str]) -> UserError:
    test_name, train_name = (
        samples.source.format_row_name(samples.image_digests.index[samples.image_digests == pixel_digest][0])
        for samples, pixel_digest in zip((test, train), next(iter(duplicates.items())), strict=True)
    )
    return UserError(
        f"Train/test overlap: {len(duplicates)} images in the test split of {test.source.name} are copies of training "
        f"images, possibly re-encoded or resized. For example, {test_name} of the test split is {train_name} of the "
        "training split. Remove the copies from one split."
    )


def _map_questions_to_labels(samples: SampleSet) -> dict[str, str]:
    return dict(zip(samples.rows["question"], assign_labels(samples), strict=True))


def _select_examples(
    samples: SampleSet, labels: dict[str, str], absent_candidates: dict[str, str], max_questions: int, set_name: str
) -> list[TuningExample]:
    """Return an example for each image, with `max_questions` of its questions and an annotation for all `labels`.

    Each of `absent_candidates` that an image is known to lack gets an annotation of 0, and one of them a question.
    """
    rows, examples = samples.rows.set_index("id"), []
    absent_questions = _find_absent_questions(samples, absent_candidates)
    for image, pixel_digest, image_samples in samples.iter_by_image(samples.image_digests.notna()):
        selected = sorted(image_samples, key=lambda sample: compute_digest(sample.id))[:max_questions]
        counts = {sample.text: int(rows["count"][sample.id]) for sample in selected}
        row = rows.loc[selected[0].id]
        load_image = partial(_get_stored_image, image)
        annotations = [
            LabelCount(labels[sample.text], int(rows["count"][sample.id]), sample.points) for sample in image_samples
        ]
        if questions := absent_questions.get(pixel_digest):
            annotations += [LabelCount(labels[question], 0) for question in questions]
            if len(counts) < max_questions:
                counts[random.Random(pixel_digest).choice(questions)] = 0
        condition, layout_id = _find_condition(samples, row), str(row["layout_id"])
        examples.append(
            TuningExample(pixel_digest, layout_id, load_image, counts, condition, tuple(annotations), set_name)
        )
    return examples


def _find_absent_questions(samples: SampleSet, labels: dict[str, str]) -> dict[str, list[str]]:
    """Return by pixel digest the questions of `labels` whose class the annotations of `samples` show to be absent."""
    source = samples.source
    if not (source.exhaustive_files and labels):
        return {}
    classes = source.table["label"].str.strip()  # of all rows, since a filter or a limit may have dropped some
    known_classes, classes_by_file = set(classes), classes.groupby(source.table["file_name"]).unique()
    questions = {label: question for question, label in sorted(labels.items()) if label in known_classes}
    return {
        pixel_digest: [questions[label] for label in sorted(set(questions).difference(*classes_by_file[files]))]
        for pixel_digest, files in samples.rows["file_name"].groupby(samples.image_digests).unique().items()
        if source.exhaustive_files.issuperset(files)
    }


def _find_condition(samples: SampleSet, row: pd.Series) -> Condition | None:
    """Return the grid condition that `row` shows. A copy of the grid is recognised by its columns."""
    if samples.source.build and samples.source.build.config != MAIN:
        return None
    values = {name: str(value) for name, value in row.items()}
    return next((condition for condition in CONDITIONS if _has_condition(values, condition)), None)


def _has_condition(values: dict[str, str], condition: Condition) -> bool:
    """Compare all fields except `object_color`, because a multicolour row records only its first object's colour."""
    return all(values.get(name) == value for name, value in asdict(condition).items() if name != "object_color")


def _get_stored_image(image: bytes | Path) -> bytes | Path:
    return image
