"""Tuning into a directory: fit the methods, select one by cross-validation, test all of them, and store that one."""

import logging
import math
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from sklearn.model_selection import GroupKFold

from eval.analysis.tune import baselines
from eval.analysis.tune.comparison import (
    CONSTANT_RUN,
    PROMPT_RUN,
    build_comparison_table,
    build_learning_curve,
    compute_selection_error,
    describe_comparison,
    describe_learning_curve,
)
from eval.analysis.tune.context import AUTO, TuningContext, check_supports_gradients
from eval.analysis.tune.data import BUILT_IN_SUFFIX, HeldOutImage, TuningData, TuningExample, build_held_out_images
from eval.analysis.tune.loss import remove_prefix_cache
from eval.analysis.tune.methods import METHODS, Fit, Method
from eval.analysis.tune.report import (
    BASELINE_RUN,
    BUILT_IN_NOTE,
    TUNED_RUN,
    build_transfer_table,
    describe_side_effects,
    generate_transfer_replies,
)
from eval.analysis.tune.result import Tuning
from eval.analysis.tune.time_budget import TimeBudget
from eval.analysis.tune.trainer import TRAIN_BATCH_SIZE
from vlm_count.errors import UserError
from vlm_count.hashing import compute_digest

logger = logging.getLogger(__name__)

FOLD_COUNT = 4
CURVE_FRACTIONS, MIN_CURVE_IMAGES = (1 / 4, 1 / 2), 4
MIN_FIT_STEPS = 5  # `auto` skips a method that cannot have as many steps in each fit
TIMING_IMAGE_COUNT = 3
Predict = Callable[[Sequence[HeldOutImage]], pd.DataFrame]


@dataclass(frozen=True)
class MethodResult:
    """A method with its fit on all training examples, and its replies."""

    method: Method
    fit: Fit
    max_fit_seconds: float
    test_replies: pd.DataFrame
    out_of_fold_replies: pd.DataFrame | None


def split_folds(data: TuningData) -> list[tuple[list[TuningExample], list[TuningExample]]]:
    """Return the training and held-out examples of each fold of `data`. Groups and near duplicates stay together."""
    examples = data.examples
    groups = [compute_digest(data.linked_groups.get(example.layout_id, example.layout_id)) for example in examples]
    if len(set(groups)) < FOLD_COUNT:
        raise UserError(
            f"Cross-validation needs {FOLD_COUNT} groups that are not near duplicates of each other, got "
            f"{len(set(groups))}. Give more varied images."
        )
    return [
        ([examples[index] for index in train_indices], [examples[index] for index in held_out_indices])
        for train_indices, held_out_indices in GroupKFold(FOLD_COUNT).split(groups, groups=groups)
    ]


class TuningPipeline:
    """Runs the method in the options of `context`, or all of them for "auto", within `budget`."""

    def __init__(self, context: TuningContext, budget: TimeBudget) -> None:
        self._context, self._budget, self._data = context, budget, context.data
        self._is_auto = context.options.method == AUTO
        self._folds, self._test_images = split_folds(context.data), build_held_out_images(context.data.test_examples)
        self._notes: list[str] = []
        self._has_reply_forms = False
        # Generating an image's replies takes this long, before and after the engine has cached its features.
        self._uncached_seconds = self._cached_seconds = 0.0

    def run_stages(self, out: Path, side_effect_images: Sequence[HeldOutImage]) -> Tuning:
        """Write the tuning and its report to `out`. A method that changes replies also answers `side_effect_images`."""
        context, data = self._context, self._data
        names = list(METHODS) if self._is_auto else [context.options.method]
        gradient_names = [name for name in names if METHODS[name].uses_gradients]
        candidates = {name: self._fit_candidate(name) for name in names if name not in gradient_names}
        replies = {CONSTANT_RUN: baselines.predict_constant(data.examples, self._test_images, data.labels)}
        replies |= self._generate_baseline_replies()
        for index, name in enumerate(gradient_names):
            if candidate := self._try_gradient_method(name, len(gradient_names) - index):
                candidates[name] = candidate
        errors = self._compute_cross_validated_errors(candidates)
        name = min(candidates, key=lambda name: errors.get(name, math.inf))
        selected = candidates[name]
        controls = {} if self._is_auto else selected.method.fit_controls(data.examples, selected.max_fit_seconds)
        fits = {run: candidate.fit for run, candidate in candidates.items()} | controls
        replies |= {run: candidate.test_replies for run, candidate in candidates.items()}
        replies |= {run: control.predict(self._test_images) for run, control in controls.items()}

        tables = {"replies": _concatenate_runs(replies)}
        readout_runs = [run for run in candidates if run not in gradient_names]
        tables["comparison"] = build_comparison_table(tables["replies"], name, errors, readout_runs)
        curve_replies = {(run, len(data.examples)): replies[run] for run in (CONSTANT_RUN, BASELINE_RUN, *candidates)}
        if context.options.learning_curve:
            for run in dict.fromkeys([*readout_runs, name]):
                curve_replies |= self._fit_subsets(run, candidates[run])
        tables["learning_curve"] = build_learning_curve(curve_replies)
        findings = [
            *([self._describe_selection(name, candidates)] if self._is_auto else []),
            *describe_comparison(tables["comparison"], name, controls),
            *describe_learning_curve(tables["learning_curve"], name),
        ]
        if side_effect_images and name in gradient_names and self._can_test_side_effects(side_effect_images):
            tables["side_effect_replies"] = self._generate_side_effect_replies(side_effect_images, selected, controls)
            tables["transfer"] = build_transfer_table(tables["side_effect_replies"])
            findings += [BUILT_IN_NOTE] * bool(tables["transfer"]["set"].str.endswith(BUILT_IN_SUFFIX).any())
            findings += describe_side_effects(tables["transfer"])
        if training_records := _list_training_records(fits):
            tables["training"] = pd.DataFrame(training_records)
            findings.append(_describe_training(fits))

        reply_form = context.reply_forms.describe_templates() if name in gradient_names else ""
        tuning = Tuning(out, context.record.trained_on, [*findings, *self._list_notes()], tables, reply_form, name)
        for fit in (selected.fit, *controls.values()):
            fit.save(out)
        tuning.save()
        out_of_fold_replies = selected.out_of_fold_replies
        context.write_manifest(out, name, selected.test_replies if out_of_fold_replies is None else out_of_fold_replies)
        remove_prefix_cache(context.cache_directory)
        return tuning

    def _fit_candidate(self, name: str, method: Method | None = None, max_seconds: float = math.inf) -> MethodResult:
        """Cross-validate where that selects the method, or where it is cheap, since it gives more held-out errors."""
        method, out_of_fold_replies = method or METHODS[name](self._context), None
        if self._is_auto or not method.uses_gradients:
            logger.info(f"Cross-validating {name} on {FOLD_COUNT} folds of the training groups.")
            out_of_fold_replies = self._cross_validate(lambda train: method.fit_examples(train, max_seconds).predict)
        logger.info(f"Fitting {name} on all {len(self._data.examples)} training images.")
        fit = method.fit_examples(self._data.examples, max_seconds)
        return MethodResult(method, fit, max_seconds, fit.predict(self._test_images), out_of_fold_replies)

    def _cross_validate(self, fit_predictor: Callable[[list[TuningExample]], Predict]) -> pd.DataFrame:
        return pd.concat([fit_predictor(train)(build_held_out_images(held_out)) for train, held_out in self._folds])

    def _compute_cross_validated_errors(self, candidates: dict[str, MethodResult]) -> dict[str, float]:
        replies = {
            name: candidate.out_of_fold_replies
            for name, candidate in candidates.items()
            if candidate.out_of_fold_replies is not None
        }
        if replies:
            replies[CONSTANT_RUN] = self._cross_validate(
                lambda train: lambda images: baselines.predict_constant(train, images, self._data.labels)
            )
        return {name: compute_selection_error(rows) for name, rows in replies.items()}

    def _generate_baseline_replies(self) -> dict[str, pd.DataFrame]:
        """Return the plain model's replies to the test questions, and for `auto` those under its best prompt."""
        context = self._context
        if self._is_auto:
            self._uncached_seconds = self._budget.load_or_decide("uncached seconds", self._measure_reply_seconds)
            self._cached_seconds = self._budget.load_or_decide("cached seconds", self._measure_reply_seconds)
        replies = {BASELINE_RUN: baselines.generate_prompt_replies(context, self._test_images, None)}
        if not self._is_auto:
            return replies
        image_count = len(baselines.select_prompt_examples(self._data.examples))
        reply_count = image_count * len(baselines.list_prompt_templates(self._data.labels)) + len(self._test_images)
        required_seconds = image_count * self._uncached_seconds + reply_count * self._cached_seconds
        if self._has_time("the prompt search", required_seconds):
            logger.info(f"Comparing prompts on {image_count} training images.")
            template = baselines.select_best_prompt(context)
            replies[PROMPT_RUN] = baselines.generate_prompt_replies(context, self._test_images, template)
            wording = repr(template) if template else "the plain one"
            self._notes.append(f"The best prompt on {image_count} training images is {wording}.")
        return replies

    def _measure_reply_seconds(self) -> float:
        images, start_time = self._test_images[:TIMING_IMAGE_COUNT], time.monotonic()
        with tempfile.TemporaryDirectory() as directory:
            generate_transfer_replies(self._context.engine, images, {BASELINE_RUN: None}, Path(directory))
        return (time.monotonic() - start_time) / len(images)

    def _try_gradient_method(self, name: str, remaining_method_count: int) -> MethodResult | None:
        """Fit the method `name`. For `auto`, it gets its share of the remaining time, or is skipped with a note."""
        context, budget = self._context, self._budget
        if not self._is_auto:
            return self._fit_candidate(name, max_seconds=context.options.max_fit_seconds)
        image_count, fit_count = len(self._data.examples), FOLD_COUNT + 1
        # Each training image is prefilled once and answered once out of fold, and each test image is answered once.
        overhead_seconds = (2 * image_count + len(self._test_images)) * self._cached_seconds
        form_seconds = 0 if self._has_reply_forms else image_count * self._uncached_seconds
        if not self._has_time(name, form_seconds + overhead_seconds + fit_count * self._min_fit_seconds):
            return None

        def divide_time() -> float:
            # One more fit's time is reserved for the learning curve of the selected method.
            training_seconds = budget.remaining_seconds - remaining_method_count * overhead_seconds
            return max(training_seconds / (remaining_method_count * fit_count + 1), self._min_fit_seconds)

        try:
            check_supports_gradients(context.factory)
            method, self._has_reply_forms = METHODS[name](context), True
            max_seconds = budget.load_or_decide(f"seconds per fit of {name}", divide_time)
            return self._fit_candidate(name, method, min(max_seconds, context.options.max_fit_seconds))
        except UserError as error:
            self._notes.append(f"Skipped {name}. {error}")
            return None

    @property
    def _min_fit_seconds(self) -> float:
        """A training pass over an image costs about as much as generating its replies."""
        return min(MIN_FIT_STEPS, self._context.options.training.steps) * TRAIN_BATCH_SIZE * self._cached_seconds

    def _has_time(self, stage: str, required_seconds: float) -> bool:
        if reason := self._budget.explain_skip(stage, required_seconds) if self._is_auto else None:
            logger.info(reason)
            self._notes.append(reason)
        return not reason

    def _fit_subsets(self, name: str, candidate: MethodResult) -> dict[tuple[str, int], pd.DataFrame]:
        """Return the test replies of fits on nested subsets of the training examples, by run and image count."""
        examples = sorted(self._data.examples, key=lambda example: compute_digest(example.id))
        sizes = [size for part in CURVE_FRACTIONS if (size := round(part * len(examples))) >= MIN_CURVE_IMAGES]
        if training := candidate.fit.training:
            reply_seconds = len(sizes) * len(self._test_images) * self._cached_seconds
            if not self._has_time(
                f"the learning curve of {name}", training.seconds * sum(sizes) / len(examples) + reply_seconds
            ):
                return {}
        replies = {}
        for size in sizes:
            logger.info(f"Fitting {name} on {size} images, for the learning curve.")
            fit = candidate.method.fit_examples(examples[:size], candidate.max_fit_seconds * size / len(examples))
            replies[name, size] = fit.predict(self._test_images)
        return replies

    def _can_test_side_effects(self, images: Sequence[HeldOutImage]) -> bool:
        return self._has_time("the side-effect tests", len(images) * (self._uncached_seconds + self._cached_seconds))

    def _generate_side_effect_replies(
        self, images: Sequence[HeldOutImage], selected: MethodResult, controls: dict[str, Fit]
    ) -> pd.DataFrame:
        engine, cache_directory = self._context.engine, self._context.cache_directory
        replies = {BASELINE_RUN: generate_transfer_replies(engine, images, {BASELINE_RUN: None}, cache_directory)}
        replies |= {run: fit.predict(images) for run, fit in ({TUNED_RUN: selected.fit} | controls).items()}
        return _concatenate_runs(replies)

    def _describe_selection(self, name: str, candidates: dict[str, MethodResult]) -> str:
        if len(candidates) == 1:
            return f"Stored {name}, the only method that ran."
        return (
            f"Stored {name}, which has the lowest error of {', '.join(candidates)} in {FOLD_COUNT}-fold grouped "
            "cross-validation on the training images."
        )

    def _list_notes(self) -> list[str]:
        excess_seconds = self._budget.load_or_decide("excess seconds", lambda: max(0, -self._budget.remaining_seconds))
        if not excess_seconds:
            return self._notes
        return [
            *self._notes,
            f"The time limit was exceeded by {excess_seconds / 60:.1f} minutes. The read-out and the plain model "
            "always run, and the cost of the other stages is estimated.",
        ]


def _concatenate_runs(replies: dict[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat([rows.assign(run=run) for run, rows in replies.items()], ignore_index=True)


def _describe_training(fits: dict[str, Fit]) -> str:
    """Return how long each of `fits` trained, since a time limit can leave it with very few steps."""
    parts = [
        f"{run} {max(result.validation_losses)} in {result.seconds / 60:.1f} minutes"
        for run, fit in fits.items()
        if (result := fit.training)
    ]
    return f"Training steps: {', '.join(parts)}."


def _list_training_records(fits: dict[str, Fit]) -> list[dict[str, object]]:
    return [
        {"run": run, "learning_rate": result.learning_rate, "step": step, "validation_loss": value}
        | {"total_seconds": result.seconds}
        for run, fit in fits.items()
        if (result := fit.training)
        for step, value in result.validation_losses.items()
    ]
