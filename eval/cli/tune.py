"""The `tune` command."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from eval.cli.options import parse_settings
from eval.config import AUTO_TUNING_MINUTES, TUNING_METHOD, TUNING_QUERIES, TUNING_STEPS


def tune(
    context: typer.Context,
    out: Annotated[
        Path,
        typer.Option(
            help="The directory for the tuning and its report. For gains, it may be a file such as gains.safetensors.",
            metavar="PATH",
        ),
    ],
    method: Annotated[
        str,
        typer.Option(
            help="What is trained: gains (a factor on each head's attention to the image), readout (a small head on "
            "the frozen image features), lora (a PEFT adapter), or auto (the best of them in cross-validation).",
            metavar="NAME",
        ),
    ] = TUNING_METHOD,
    time_limit: Annotated[
        float | None,
        typer.Option(
            help=f"How long auto may take. It skips what does not fit. Default: {AUTO_TUNING_MINUTES}.",
            metavar="MINUTES",
        ),
    ] = None,
    test_limit: Annotated[
        int | None,
        typer.Option(
            help="The most test images. Default: half the training images, from 30 to 150, or 200 for a gains file.",
            metavar="IMAGES",
        ),
    ] = None,
    side_effects: Annotated[
        bool | None,
        typer.Option(
            help="Also test gains or LoRA on drawn shapes, on distractors and on questions that are not about number. "
            "Default: on for synthetic data and for a gains file.",
            show_default=False,
        ),
    ] = None,
    learning_curve: Annotated[
        bool,
        typer.Option(help="Also fit on a quarter and on half of the images, which adds 75% to the training time."),
    ] = True,
    steps: Annotated[
        int, typer.Option(help="The most training steps for each fit of gains or LoRA, with 12 images in a step.")
    ] = TUNING_STEPS,
    fit_time_limit: Annotated[
        float | None, typer.Option(help="The most training time for each fit of gains or LoRA.", metavar="MINUTES")
    ] = None,
    seed: Annotated[int, typer.Option(help="The seed for the initial parameters and the order of the images.")] = 0,
    queries: Annotated[
        str,
        typer.Option(
            help="Where the gains act: text (everywhere after the image), or reply (only while the model answers, "
            "which is quicker to tune and does less)."
        ),
    ] = TUNING_QUERIES,
) -> None:
    """Learn to count from labelled images, and test the result on others.

    It trains on up to --limit images, 512 by default, of --dataset or of the grid's train split. --config may list
    several configs, as in main,binding,scenes. The same command resumes.
    """
    settings = parse_settings(context.obj)

    from eval.analysis.tune.api import publish_tuning, run_tuning
    from eval.analysis.tune.context import TrainingConfig, TuningOptions

    training = TrainingConfig(steps, seed, queries)
    options = TuningOptions(method, training, time_limit, fit_time_limit, test_limit, side_effects, learning_curve)
    tuning = run_tuning(settings, out, options)
    print(f"{tuning}\n\nReport: {tuning.folder}")
    if tuning.file.is_file():
        print(f"To use the gains: --reweight tuned:file={tuning.file}")
    arguments = shlex.join(["--model", settings.model, "--tuned", str(tuning.file)])
    print(f"To count new images: python -m eval predict {arguments} --label LABEL IMAGES")
    publish_tuning(tuning, settings)
