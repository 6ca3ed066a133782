"""The options of a tuning, and the state that all of its methods share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

from eval.analysis.common import compute_analysis_key
from eval.analysis.tune.data import TuningData, TuningExample, split_for_validation
from eval.analysis.tune.targets import ReplyForms, read_reply_forms
from eval.analysis.tune.trainer import TRAIN_BATCH_SIZE, Schedule
from eval.data.images import decode_image
from eval.engine import EngineFactory, LocalEngine
from eval.interventions.gains import GainsHeader
from eval.interventions.provenance import (
    DIGEST_LENGTH,
    TrainingRecord,
    compute_group_digest,
    compute_weight_fingerprint,
    get_decoder_sizes,
    get_processor_settings,
)
from eval.interventions.tuning import HeldOutPair, write_manifest
from eval.models.architectures import DecoderSpec
from vlm_count.errors import UserError
from vlm_count.hashing import compute_digest
from vlm_count.pixels import compute_pixel_digest

TUNING_VERSION = 2  # increment it when a change would alter cached results
CACHE_ROOT = ".work"  # in the tuning's directory, or in the report directory of a gains file
AUTO = "auto"
MIN_GROUPS_FOR_EARLY_STOPPING = 64  # with fewer, the validation loss is too noisy to select a step
MAX_EPOCHS_WITHOUT_VALIDATION = 10


@dataclass(frozen=True)
class TrainingConfig:
    """The arguments of `tune` that every recipe includes. A new field would change the recipe of stored gains."""

    steps: int
    seed: int
    queries: Any


@dataclass(frozen=True)
class TuningOptions:
    """The arguments of `tune` that are not in `Settings`. `tune` documents them."""

    method: str
    training: TrainingConfig
    time_limit: float | None = None
    fit_time_limit: float | None = None
    test_limit: int | None = None
    side_effects: bool | None = None
    learning_curve: bool = True

    @property
    def max_fit_seconds(self) -> float:
        """`fit_time_limit` in seconds, or infinity."""
        return 60 * self.fit_time_limit if self.fit_time_limit else math.inf


def build_training_record(factory: EngineFactory, data: TuningData, *recipe_inputs: object) -> TrainingRecord:
    """Describe the model of `factory` and the training examples of `data`. The recipe also hashes `recipe_inputs`."""
    settings, handle, examples = factory.settings, factory.model_handle, data.examples
    image_digests = [compute_pixel_digest(decode_image(example.image()))[:DIGEST_LENGTH] for example in examples]
    labels = [[example.layout_id, example.counts] for example in examples]
    counts = [count for example in examples for count in example.counts.values()]
    summary = f"{len(examples)} images of {data.description}, with counts from {min(counts)} to {max(counts)}"
    groups = {compute_group_digest(data.dataset_name, example.layout_id) for example in examples if data.dataset_name}
    return TrainingRecord(
        model=settings.name or handle.name,
        commit=handle.commit,
        model_type=handle.config.model_type,
        sizes=get_decoder_sizes(handle.config),
        trained_on=", ".join([summary, *(f"{key}={value}" for key, value in settings.processor_args.items())]),
        pictures=sorted(set(image_digests)),
        recipe=compute_analysis_key(factory, TUNING_VERSION, image_digests, labels, *recipe_inputs),
        dtype=handle.dtype,
        processor_settings=get_processor_settings(factory.prompt_processor),
        perceptual_hashes=sorted(set(data.perceptual_hashes)),
        groups=sorted(groups),
    )


def check_supports_gradients(factory: EngineFactory) -> None:
    """Raise `UserError` unless the model of `factory` supports the packed passes that gains and LoRA train on."""
    config = factory.model_handle.config
    requirement = "Training gains or LoRA reuses the keys and values of each image's prefix"
    if DecoderSpec.from_config(config).is_recurrent:
        raise UserError(f"{requirement}. {config.model_type} has recurrent layers, so it cannot be tuned with them.")
    if factory.settings.share != "prefix":
        raise UserError(f"{requirement}, so it needs --share prefix, got {factory.settings.share}.")
    if "prefix" not in factory.cache_modes:
        raise UserError(
            f"{requirement}. Prefix sharing is not supported for {config.model_type}, so it cannot be tuned with them. "
            "docs/reference/models.md lists the families that support it."
        )


@dataclass(frozen=True, eq=False)
class TuningContext:
    """A loaded model with its data. `cache_directory` is specific to the recipe of `record`."""

    factory: EngineFactory
    engine: LocalEngine
    data: TuningData
    options: TuningOptions
    record: TrainingRecord
    cache_directory: Path

    @cached_property
    def fingerprint(self) -> dict[str, Tensor]:
        """The fingerprint of the base model's weights."""
        return compute_weight_fingerprint(self.engine.model)

    @cached_property
    def reply_forms(self) -> ReplyForms:
        """The reply templates that gains and LoRA are trained on. It raises `UserError` if they cannot be trained."""
        if self.engine.cache_mode != "prefix":
            raise UserError(
                "This model cannot be tuned. Tuning needs prefix caching, which failed the model's self-check: "
                f"{self.engine.cache_mode_failures['prefix']}"
            )
        return read_reply_forms(self.engine, self.data.examples, self.cache_directory)

    def build_gains_header(self, control: Any) -> GainsHeader:
        """Return the header of the file of the gains, or of their `control`."""
        return GainsHeader(control=control, queries=self.options.training.queries, **self.record.model_dump())

    def create_fit_directory(self, name: str, examples: Sequence[TuningExample]) -> Path:
        """Create the cache directory of the fit `name` on `examples`, if it is missing, and return it."""
        directory = self.cache_directory / f"{name}-{compute_digest([example.id for example in examples])[:16]}"
        directory.mkdir(exist_ok=True)
        return directory

    def build_schedule(self, examples: Sequence[TuningExample], max_seconds: float) -> Schedule:
        """Schedule a fit of at most `max_seconds` on `examples`, with as many epochs as a fit on all examples has."""
        config = self.options.training
        steps = math.ceil(config.steps * len(examples) / len(self.data.examples))
        if len({example.layout_id for example in examples}) >= MIN_GROUPS_FOR_EARLY_STOPPING:
            return Schedule(*split_for_validation(examples), steps, config.seed, max_seconds)
        steps_per_epoch = max(1, len(examples) / TRAIN_BATCH_SIZE)
        steps = min(steps, math.ceil(MAX_EPOCHS_WITHOUT_VALIDATION * steps_per_epoch))
        return Schedule(examples, [], steps, config.seed, max_seconds)

    def write_manifest(self, out: Path, method: Any, held_out_replies: pd.DataFrame) -> None:
        """Complete the tuning by `method` at `out`. The errors of `held_out_replies` calibrate its conformal range."""
        labels = self.data.labels
        held_out: dict[str, list[HeldOutPair]] = {}
        for row in held_out_replies.itertuples():
            prediction = None if pd.isna(row.prediction) else max(0, round(row.prediction))
            held_out.setdefault(labels[row.question], []).append((prediction, int(row.truth)))
        trained_labels = {annotation.label for example in self.data.examples for annotation in example.annotations}
        write_manifest(
            out,
            method,
            record=self.record,
            settings=self.factory.settings,
            weights_digest=self.factory.model_handle.weights_digest,
            fingerprint=self.fingerprint,
            dataset_name=self.data.dataset_name,
            labels={label: question for question, label in labels.items() if label in trained_labels},
            held_out=held_out,
        )
