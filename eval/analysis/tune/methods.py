"""The tuning methods. A new one is a subclass of `Method` with an entry in `METHODS`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar

import numpy as np
import pandas as pd

from eval import readout
from eval.analysis.tune.context import AUTO, TuningContext
from eval.analysis.tune.data import HeldOutImage, TuningExample, build_held_out_images
from eval.analysis.tune.lora import LoraAdapter, LoraLoss
from eval.analysis.tune.loss import GainsLoss, PrefixCache
from eval.analysis.tune.report import TUNED_RUN, build_reply_record, generate_transfer_replies
from eval.analysis.tune.trainer import TrainingResult, load_or_train, train_best_learning_rate
from eval.interventions.gains import QUESTION_CONTROL, GainsFile, TunedStep, get_control_path, write_gains
from eval.interventions.intervention import Intervention
from eval.interventions.lora import apply_adapter
from eval.interventions.tuning import GAINS_FILE, READOUT_FILE
from vlm_count.terminal import create_progress_bar


@dataclass(frozen=True)
class Fit:
    """The outcome of fitting a method to some examples."""

    predict: Callable[[Sequence[HeldOutImage]], pd.DataFrame]  # a replies table, with a row for each question in order
    save: Callable[[Path], None]  # writes the method's files into a directory
    training: TrainingResult | None = None


class Method(ABC):
    """A way to learn counts from examples. Its constructor does the work that all fits in a `context` share."""

    # Whether it trains the model's own replies by gradient descent. Such a method is slow, and can have side effects.
    uses_gradients: ClassVar[bool] = True

    def __init__(self, context: TuningContext) -> None:
        self.context = context

    @abstractmethod
    def fit_examples(self, examples: Sequence[TuningExample], max_seconds: float) -> Fit:
        """Fit `examples`, a subset of the context's, with at most `max_seconds` of training. It can resume."""

    def fit_controls(self, examples: Sequence[TuningExample], max_seconds: float) -> dict[str, Fit]:
        """Fit the method's controls as `fit_examples` would with `examples` and `max_seconds`. Return them by name."""
        return {}


class ReadoutMethod(Method):
    """A small head on the frozen image features. It gives a count, but no reply."""

    uses_gradients = False

    def __init__(self, context: TuningContext) -> None:
        super().__init__(context)
        # Where the model will also reply to an image, one whole pass of the vision tower serves both.
        self._features = self._collect_features(context.data.examples, context.options.method == AUTO)
        self._features |= self._collect_features(context.data.test_examples, with_image_tokens=True)

    def _collect_features(
        self, examples: Sequence[TuningExample], with_image_tokens: bool
    ) -> dict[str, readout.ImageFeatures]:
        images = build_held_out_images(examples)
        with create_progress_bar("Reading features", len(images), "image", items=images) as progress_bar:
            stored_images = (image.image() for image in progress_bar)
            features = readout.collect_features(self.context.engine, stored_images, with_image_tokens)
        return {image.id: image_features for image, image_features in zip(images, features, strict=True)}

    def fit_examples(self, examples: Sequence[TuningExample], max_seconds: float) -> Fit:
        """Fit a head to all annotations of `examples`. It ignores `max_seconds`, since its cost is fixed."""
        path = self.context.create_fit_directory("readout", examples) / READOUT_FILE
        if not path.is_file():
            rows = [
                readout.ReadoutExample(self._features[image.id], annotation.label, annotation.count, annotation.points)
                for example, image in zip(examples, build_held_out_images(examples), strict=True)
                for annotation in example.annotations
            ]
            readout.fit_readout(rows, self.context.options.training.seed).save(path)
        head = readout.load_readout(path)
        return Fit(partial(self._predict_counts, head), lambda directory: head.save(directory / READOUT_FILE))

    def _predict_counts(self, head: readout.Readout, images: Sequence[HeldOutImage]) -> pd.DataFrame:
        records = []
        for image in images:
            for question in image.questions:
                label = self.context.data.labels[question.text]
                count = head.predict_count(self._features[image.id], label) if label in head.labels else np.nan
                records.append(build_reply_record(image, question, TUNED_RUN, "", count))
        return pd.DataFrame(records)


class LoraMethod(Method):
    """A PEFT adapter on the upper half of the decoder."""

    def __init__(self, context: TuningContext) -> None:
        super().__init__(context)
        self._adapter = LoraAdapter(context.engine.model, context.options.training.seed)
        self._reply_forms = context.reply_forms

    def fit_examples(self, examples: Sequence[TuningExample], max_seconds: float) -> Fit:
        """Train the adapter on `examples` for at most `max_seconds`."""
        context, directory = self.context, self.context.create_fit_directory("lora", examples)

        def train_adapter() -> TrainingResult:
            loss, schedule = self._loss, context.build_schedule(examples, max_seconds)
            with context.engine.enable_gradients(), self._adapter.inject_layers():
                return train_best_learning_rate("LoRA", loss, schedule, directory)

        result = load_or_train(directory, train_adapter)
        save_adapter = partial(
            self._adapter.save_files, result.parameters, self._locate_base_model(), context.record.commit
        )

        def generate_replies(images: Sequence[HeldOutImage]) -> pd.DataFrame:
            """The adapter is loaded from its files, so that the replies are those of a later run."""
            with TemporaryDirectory() as adapter_directory:
                save_adapter(Path(adapter_directory))
                with apply_adapter(
                    context.engine.model, Path(adapter_directory), context.factory.settings.trust_remote_code
                ):
                    return generate_transfer_replies(context.engine, images, {TUNED_RUN: None}, directory)

        return Fit(generate_replies, save_adapter, result)

    @cached_property
    def _loss(self) -> LoraLoss:
        """It runs the model on every example, which a finished tuning must not repeat."""
        context = self.context
        return LoraLoss(
            context.engine, self._adapter, self._reply_forms, context.data.examples, context.cache_directory
        )

    def _locate_base_model(self) -> str | None:
        """Return the Hub id or the absolute directory of the model, so that the adapter loads from any directory."""
        if self.context.record.commit:
            return self.context.factory.settings.model
        location = self.context.engine.model.name_or_path
        return str(Path(location).resolve()) if location and Path(location).is_dir() else location or None


class GainsMethod(Method):
    """A gain on the image tokens for each attention head."""

    def __init__(self, context: TuningContext) -> None:
        super().__init__(context)
        self._reply_forms = context.reply_forms

    def fit_examples(self, examples: Sequence[TuningExample], max_seconds: float) -> Fit:
        """Train the gains on `examples` for at most `max_seconds`."""
        return self._fit_gains(None, examples, max_seconds)

    def fit_controls(self, examples: Sequence[TuningExample], max_seconds: float) -> dict[str, Fit]:
        """Train as many gains on the question's tokens, on the same `examples` and for at most `max_seconds`."""
        return {f"{QUESTION_CONTROL} control": self._fit_gains(QUESTION_CONTROL, examples, max_seconds)}

    @cached_property
    def _prefix_cache(self) -> PrefixCache:
        """It runs the model on every example, which a finished tuning must not repeat."""
        context, queries = self.context, self.context.options.training.queries
        return PrefixCache(context.engine, context.cache_directory, queries, self._reply_forms, context.data.examples)

    def _fit_gains(self, control: str | None, examples: Sequence[TuningExample], max_seconds: float) -> Fit:
        context = self.context
        header, directory = (
            context.build_gains_header(control),
            context.create_fit_directory(control or "gains", examples),
        )

        def train_gains() -> TrainingResult:
            loss, schedule = GainsLoss(self._prefix_cache, header), context.build_schedule(examples, max_seconds)
            with context.engine.enable_gradients():
                return train_best_learning_rate(
                    f"the {control} control" if control else "the gains", loss, schedule, directory
                )

        result = load_or_train(directory, train_gains)
        step = TunedStep.from_gains_file(GainsFile(Path(GAINS_FILE), header, result.parameters, ""))

        def generate_replies(images: Sequence[HeldOutImage]) -> pd.DataFrame:
            return generate_transfer_replies(context.engine, images, {TUNED_RUN: Intervention((step,))}, directory)

        def save_gains(out: Path) -> None:
            write_gains(get_control_path(out / GAINS_FILE, control), header, result.parameters | context.fingerprint)

        return Fit(generate_replies, save_gains, result)


# `auto` tries them in this order.
METHODS: Mapping[str, type[Method]] = {"readout": ReadoutMethod, "lora": LoraMethod, "gains": GainsMethod}
