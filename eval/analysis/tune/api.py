"""`tune`: validate the arguments and the output path, load the data and the model, and run the tuning."""

import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from dataset_builder.defaults import MAIN
from eval.analysis.common import check_analysis_is_supported
from eval.analysis.tune.context import (
    AUTO,
    CACHE_ROOT,
    TrainingConfig,
    TuningContext,
    TuningOptions,
    build_training_record,
    check_supports_gradients,
)
from eval.analysis.tune.custom_data import SplitPolicy, load_tuning_data
from eval.analysis.tune.data import DEFAULT_IMAGE_COUNT, MIN_LAYOUT_COUNT, HeldOutImage, TuningData, check_layout_count
from eval.analysis.tune.gains_file import list_gains_paths, tune_gains_file
from eval.analysis.tune.methods import METHODS
from eval.analysis.tune.pipeline import TuningPipeline
from eval.analysis.tune.result import Tuning
from eval.analysis.tune.side_effects import Coverage, build_transfer_images, exclude_trained_images
from eval.analysis.tune.time_budget import TimeBudget
from eval.config import (
    AUTO_TUNING_MINUTES,
    TUNING_METHOD,
    TUNING_QUERIES,
    TUNING_SETTINGS,
    TUNING_STEPS,
    LoadedModel,
    Settings,
    document_options,
    resolve_settings,
)
from eval.engine import EngineFactory
from eval.interventions.gains import read_gains
from eval.interventions.tuning import REPORT_SUFFIX, open_tuning
from eval.metadata import GAINS_SUFFIX, MANIFEST_FILE
from eval.runs.tuning_hub import push_tuning
from vlm_count.errors import UserError, create_unknown_name_error
from vlm_count.files import lock_directory
from vlm_count.hub import Repo
from vlm_count.names import find_name, normalize_name, parse_name_list

logger = logging.getLogger(__name__)

MAX_STEPS, MAX_IMAGES, MAX_SEED = 100_000, 100_000, 2**32 - 1
MIN_MINUTES, MAX_MINUTES = 0.01, 100_000
MAX_QUESTIONS_PER_IMAGE = 4
MIN_HOLDOUT_GROUPS = 10  # an interval needs 8, and a 90% conformal range 9


@document_options(TUNING_SETTINGS)
def tune(
    model: Any,
    processor: Any = None,
    *,
    out: str | Path,
    method: str = TUNING_METHOD,
    steps: int = TUNING_STEPS,
    seed: int = 0,
    queries: str = TUNING_QUERIES,
    time_limit: float | None = None,
    fit_time_limit: float | None = None,
    test_limit: int | None = None,
    side_effects: bool | None = None,
    learning_curve: bool = True,
    **options: Any,
) -> Tuning:
    """Learn to count from labelled images, and test the result on others. The same call resumes after an interruption.

    Args:
        model: A Hub id, a directory or a loaded model. A loaded model cannot resume.
        processor: The processor of a loaded model. Otherwise None, a Hub id or a directory.
        out: The directory for the tuning and its report. For gains it may be a file whose name ends in .safetensors.
        method: "gains", "readout", "lora", or "auto" to select one of them by cross-validation.
        steps: The maximum number of training steps of gains or LoRA.
        seed: The seed of the initial parameters and of the order of the training images.
        queries: Where the gains apply: "text" for all positions after the image, or "reply".
        time_limit: The minutes that "auto" may take. None is 30.
        fit_time_limit: The maximum minutes of training in each fit of gains or LoRA.
        test_limit: The maximum number of test images. None is half the training images, from 30 to 150, or 200 for a
            gains file.
        side_effects: Whether to test on the built-in drawn images too. None does so for synthetic data or a gains file.
        learning_curve: Whether to fit on a quarter and on half of the images too. A gains file has no such curve.
        **options: The keyword arguments below.

    Returns:
        The findings, tables and figures.
    """
    for name in options.keys() - set(TUNING_SETTINGS):
        raise create_unknown_name_error("option", name, TUNING_SETTINGS)
    settings, loaded = resolve_settings(model, processor, options)
    training = TrainingConfig(steps, seed, queries)
    tuning_options = TuningOptions(
        method, training, time_limit, fit_time_limit, test_limit, side_effects, learning_curve
    )
    tuning = run_tuning(settings, Path(out), tuning_options, loaded)
    publish_tuning(tuning, settings)
    return tuning


def run_tuning(settings: Settings, out: Path, options: TuningOptions, loaded: LoadedModel | None = None) -> Tuning:
    """Tune the model of `settings`, or the `loaded` one, under `options`, and write the result to `out`."""
    start_time, out, options = time.monotonic(), out.expanduser(), _resolve_options(settings, options)
    is_gains_file = options.method == "gains" and out.suffix == GAINS_SUFFIX
    work_root = _check_output_path(out, is_gains_file)
    if settings.push_to_hub:
        Repo(settings.push_to_hub, "model").check_writable(settings.public, create_pr=False)
    factory = EngineFactory(settings, loaded)
    check_analysis_is_supported(factory, "tune")
    if options.method != AUTO and METHODS[options.method].uses_gradients:
        check_supports_gradients(factory)
    data = load_tuning_data(settings, _create_split_policy(options, is_gains_file))
    _check_data(data, needs_test_examples=not is_gains_file or options.side_effects is False)
    record = build_training_record(factory, data, *_list_recipe_inputs(options, data, is_gains_file))
    _check_stored_recipe(out, is_gains_file, record.recipe)
    logger.info(f"Tuning on {record.trained_on}.")
    if data.test_examples:
        logger.info(f"{len(data.test_examples)} other images are held out for the test.")

    tests_side_effects = (is_gains_file or data.is_synthetic) if options.side_effects is None else options.side_effects
    changes_replies = options.method == AUTO or METHODS[options.method].uses_gradients
    side_effect_images = _build_side_effect_images(settings, data) if tests_side_effects and changes_replies else []
    cache_directory = work_root / record.recipe[:16]
    cache_directory.mkdir(parents=True, exist_ok=True)
    with lock_directory(work_root):
        context = TuningContext(factory, factory.create_engine(), data, options, record, cache_directory)
        if is_gains_file:
            return tune_gains_file(context, out, side_effect_images)
        budget = TimeBudget(options.time_limit, start_time, cache_directory)
        return TuningPipeline(context, budget).run_stages(out, side_effect_images)


def publish_tuning(tuning: Tuning, settings: Settings) -> None:
    """Push `tuning` to the Hub repo that `settings` names, if any."""
    if not settings.push_to_hub:
        return
    try:
        logger.info(push_tuning(tuning.file, settings.push_to_hub, settings.public))
    except UserError as error:
        raise UserError(
            f"{error}\nThe tuning is safe in {tuning.file}, and the same command pushes it later."
        ) from error


def _resolve_options(settings: Settings, options: TuningOptions) -> TuningOptions:
    """Validate `options` and `settings`, and return `options` with its canonical method name and its time limit."""
    method, config = find_name("method", options.method, [*METHODS, AUTO]), options.training
    if config.queries not in ("reply", "text"):
        raise create_unknown_name_error("queries", config.queries, ["reply", "text"])
    for name, value, minimum, maximum in (
        ("steps", config.steps, 1, MAX_STEPS),
        ("seed", config.seed, 0, MAX_SEED),
        ("limit", settings.limit or DEFAULT_IMAGE_COUNT, 1, MAX_IMAGES),
        ("test_limit", options.test_limit, 1, MAX_IMAGES),
        ("time_limit", options.time_limit, MIN_MINUTES, MAX_MINUTES),
        ("fit_time_limit", options.fit_time_limit, MIN_MINUTES, MAX_MINUTES),
    ):
        if value is not None and not minimum <= value <= maximum:
            raise UserError(f"{name} must be between {minimum} and {maximum}, got {value}.")
    if "all" in map(normalize_name, parse_name_list(settings.config)):
        raise UserError(
            f"Tuning trains on one config or on a list of them, got config={settings.config!r}. Name them, as in "
            f"{MAIN} or {MAIN},binding."
        )
    if method == AUTO:
        return replace(options, method=method, time_limit=options.time_limit or AUTO_TUNING_MINUTES)
    if options.time_limit:
        raise UserError(f"--time-limit needs --method auto, got {method}. --fit-time-limit bounds gains and LoRA.")
    if not METHODS[method].uses_gradients and (options.side_effects or options.fit_time_limit):
        raise UserError(
            f"--side-effects and --fit-time-limit do not apply to {method}, which leaves the model as it is."
        )
    return replace(options, method=method)


def _create_split_policy(options: TuningOptions, is_gains_file: bool) -> SplitPolicy:
    if is_gains_file:
        return SplitPolicy(options.test_limit or SplitPolicy.test_limit)
    needs_labels = options.method == AUTO or not METHODS[options.method].uses_gradients
    return SplitPolicy(
        options.test_limit,
        MAX_QUESTIONS_PER_IMAGE,
        MIN_HOLDOUT_GROUPS,
        compares_methods=True,
        needs_labels=needs_labels,
        mixes_conditions=True,
        asks_absent_classes=True,
    )


def _check_data(data: TuningData, needs_test_examples: bool) -> None:
    check_layout_count(data.examples)
    if needs_test_examples and not data.test_examples:
        raise UserError(
            f"No image of {data.description} is left for the test. Training needs {MIN_LAYOUT_COUNT} groups, and the "
            "test needs others that have a trained label and no near duplicate in training. Give 30 or more images."
        )


def _list_recipe_inputs(options: TuningOptions, data: TuningData, is_gains_file: bool) -> list[object]:
    """List what determines the trained parameters, other than the model, the images and their questions."""
    if is_gains_file and not options.fit_time_limit:
        return [options.training]
    annotations = [example.annotations for example in data.examples]
    limits = [float(options.time_limit or 0), float(options.fit_time_limit or 0)]
    return [options.training, options.method, limits, annotations]


def _check_output_path(out: Path, is_gains_file: bool) -> Path:
    """Reject an `out` that has unrelated files, and return the directory for the tuning's caches."""
    if is_gains_file and out.is_dir():
        raise UserError(
            f"--out must be a file if it ends in {GAINS_SUFFIX} and the method is gains, got the directory {out}."
        )
    directory = out.with_suffix(REPORT_SUFFIX) if is_gains_file else out
    if directory.is_file():
        raise UserError(f"{directory} is a file, and the tuning needs a directory there. Choose another --out.")
    if directory.exists() and any(directory.iterdir()) and not (directory / CACHE_ROOT).is_dir():
        raise UserError(f"{directory} holds files that no tuning wrote. Choose another --out.")
    return directory / CACHE_ROOT


def _check_stored_recipe(out: Path, is_gains_file: bool, recipe: str) -> None:
    """Reject an `out` that holds a finished tuning with another recipe than `recipe`."""
    if is_gains_file:
        for path in list_gains_paths(out).values():
            if path.exists() and read_gains(path).header.recipe != recipe:
                raise UserError(f"{path} holds another tuning. Choose another --out, or remove it and its controls.")
    elif (out / MANIFEST_FILE).exists() and open_tuning(out).provenance.record.recipe != recipe:
        raise UserError(f"{out} holds another tuning. Choose another --out, or remove that directory.")


def _build_side_effect_images(settings: Settings, data: TuningData) -> list[HeldOutImage]:
    grid_examples = [example for example in data.examples if example.condition]
    images = build_transfer_images(Coverage.from_examples(grid_examples, settings.instruction))
    return exclude_trained_images(images, data.examples)
