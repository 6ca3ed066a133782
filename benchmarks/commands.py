"""Measure every command's time and memory on a small input, and on one ten times that size.

Each command calls the Python function of the same name, and runs in a fork of a process that has imported the
libraries. Their import would otherwise hide how a command's own time grows.
"""

import os
import resource
import runpy
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated

import psutil
import typer
from PIL import Image

PRELOADED_MODULES = ["eval.engine.factory", "eval.runs.evaluate", "eval.cli"]
IMAGES_PER_SCALE, RUNS_PER_SCALE = 40, 3
DESIGN = "counts: 1-10\nlayouts_per_count: {scale}\nfactors:\n  object_color: [red, blue, green]\n"


def main(
    model: Annotated[str, typer.Argument(help="A small model, as `python -m tests.helpers.tiny_models MODEL` writes.")],
    only: Annotated[list[str] | None, typer.Option(help="Skip the other independent commands; repeatable.")] = None,
    scales: Annotated[list[int] | None, typer.Option("--scale", help="Repeatable.", show_default="1 and 10")] = None,
) -> None:
    """Print each command's elapsed time, its CPU time, and the peak memory that it adds to the imports."""
    context = get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    os.environ["VLM_COUNT_CACHE_GB"] = "0"  # or each command would gain from the previous one
    for scale in scales or (1, 10):
        with tempfile.TemporaryDirectory() as directory:
            for name, is_required, command in _iter_commands(model, Path(directory), scale):
                if is_required or not only or name in only:
                    with ProcessPoolExecutor(1, context) as pool:
                        print(f"{scale}× {name}: {pool.submit(_measure_module, command).result()}", flush=True)


def _iter_commands(model: str, directory: Path, scale: int) -> Iterator[tuple[str, bool, list[object]]]:
    """Yield each command's name, whether later commands read its output, and its module and arguments."""
    design, data, chat, results = (directory / name for name in ("design.yaml", "data", "chat", "results"))
    design.write_text(DESIGN.format(scale=scale))
    (images := directory / "images").mkdir()
    for index in range(IMAGES_PER_SCALE * scale):
        Image.effect_noise((512, 512), 64).save(images / f"{index}.jpg")
    model_options = ["--model", model, "--max-new-tokens", 4]
    run = ["eval", *model_options, "--dataset", data, "--output-dir", results]
    sweep = [f"--reweight=amplify:factor={number + 2}" for number in range(RUNS_PER_SCALE * scale)]
    yield "--design", True, ["dataset_builder", "--design", design, "--split=test", "--split=train", "--out", data]
    yield "--export chat", False, ["dataset_builder", "--export", "chat", "--design", design, "--out", chat]
    yield "run", True, run
    yield "run again", False, run
    yield "--probabilities", False, [*run, "--probabilities"]
    yield "--reweight published", False, [*run, "--reweight", "published", "--limit", 2 * scale, "--run-broken"]
    yield "sweep", False, [*run, *sweep, "--limit", 4, "--run-broken"]
    yield "predict", False, ["eval", "predict", *model_options, "--label", "circles", images]
    yield "report", False, ["eval", "report", results, "--by", "object_color"]
    yield "compare", False, ["eval", "compare", results]
    yield "rescore", False, ["eval", "rescore", results]
    yield "plot", False, ["eval", "plot", results, "--out", directory / "figures"]
    yield "space --export", False, ["space", "--results", results, "--export", directory / "site"]
    question = ["--image", images / "0.jpg", "--question", "How many circles are there?"]
    yield "explain", False, ["eval", "explain", *model_options, *question, "--out", directory / "maps"]
    analysis_options = [*model_options, "--dataset", data, "--limit", IMAGES_PER_SCALE * scale]
    yield "diagnose", False, ["eval", "diagnose", *analysis_options, "--out", directory / "diagnosis"]
    for method in ("gains", "readout", "lora"):
        options = ["--method", method, "--steps", scale, "--no-side-effects", "--out", directory / method]
        yield f"tune {method}", False, ["eval", "tune", *analysis_options, *options]


def _measure_module(command: list[object]) -> str:
    sys.argv = [str(argument) for argument in command]
    initial_bytes, start = psutil.Process().memory_info().rss, time.perf_counter()
    try:
        with Path(os.devnull).open("w") as output, redirect_stdout(output):
            runpy.run_module(sys.argv[0], run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            return f"failed: {stop.code}"
    seconds, cpu_seconds = time.perf_counter() - start, sum(os.times()[:4])
    added_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - initial_bytes
    return f"{seconds:.1f} s, {cpu_seconds:.1f} s of CPU, {added_bytes / 1e6:.0f} MB"


if __name__ == "__main__":
    typer.run(main)
