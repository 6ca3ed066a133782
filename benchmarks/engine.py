"""Compare the engine with the reference loop at its best batch size, in turn and on the same questions and dtype."""

import math
import resource
import statistics
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from string import digits
from typing import Annotated, Any

import torch
import typer

from benchmarks.reference import generate_reference_replies
from benchmarks.timing import time_call
from benchmarks.tuning import create_random_gains
from benchmarks.workloads import CPU_WORKLOADS, GPU_WORKLOADS, WORKLOADS, Workload
from eval.config import Settings
from eval.engine.local import LocalEngine
from eval.engine.types import Alternatives, Job, Request
from eval.hooks.bias import without_cudnn_attention
from eval.hooks.recorders import Recorder, create_attention_mass_recorder
from eval.interventions.spec import reweighting
from eval.models.processor import PromptProcessor

MEMORY_BATCH_SIZE = 20
DEFAULT_KINDS = "amplify balance record probabilities"

app = typer.Typer(add_completion=False)
WorkloadNames = Annotated[list[str] | None, typer.Argument(help=f"Any of: {', '.join(WORKLOADS)}.")]


class BenchmarkRunner:
    """Loads the model of `workload` once, and runs jobs on it with the engine or the reference loop."""

    def __init__(self, workload: Workload, batch_size: int | None = None) -> None:
        self.workload = workload
        self.model, self.processor = workload.load_model()
        self.settings = Settings(
            model=workload.model,
            processor_args=workload.processor_args,
            max_new_tokens=workload.max_new_tokens,
            batch_size=batch_size,
        )

    def create_engine(self) -> LocalEngine:
        """Create an engine, which runs its self-check."""
        return LocalEngine(self.model, self._create_prompt_processor(), self.settings)

    def run_engine(
        self, engine: LocalEngine, jobs: Iterable[Job], recorders: Sequence[Recorder] = ()
    ) -> dict[Request, str]:
        """Return the replies of `engine` to `jobs`, with `recorders` active."""
        engine.prompt_processor = self._create_prompt_processor()  # with empty caches
        return {output.request: output.text for output in engine.run_jobs(jobs, recorders=recorders)}

    def run_reference(self, jobs: list[Job], batch_size: int) -> dict[Request, str]:
        """Return the reference loop's replies to `jobs`, in batches of `batch_size`."""
        with without_cudnn_attention():  # the engine's kernels, so that cuDNN's planning time is not counted
            return generate_reference_replies(
                self.model, self.processor, jobs, batch_size, self.workload.max_new_tokens, self.workload.processor_args
            )

    def find_best_batch_size(self, jobs: list[Job]) -> int:
        """Return the reference loop's fastest batch size on the first of `jobs`, without interventions."""
        prompt_count, batch_sizes = self.workload.prompts_per_image, self.workload.batch_sizes
        jobs = [replace(job, requests=job.requests[:prompt_count]) for job in jobs]
        jobs = jobs[: math.ceil(max(batch_sizes) / prompt_count)]
        return min(batch_sizes, key=lambda batch_size: self._time_reference(jobs, batch_size))

    def _create_prompt_processor(self) -> PromptProcessor:
        return PromptProcessor(self.processor, self.model.config, self.settings)

    def _time_reference(self, jobs: list[Job], batch_size: int) -> float:
        try:
            return time_call(self.run_reference, jobs, batch_size)[0]
        except torch.OutOfMemoryError:
            return math.inf


@app.command("speed")
def compare_speed(
    names: WorkloadNames = None, repeats: int = 2, seed: int = 1, images: int = 0, dtype: str = ""
) -> None:
    """Time the engine and the reference loop, and count the replies that agree."""
    for name in names or (GPU_WORKLOADS if torch.cuda.is_available() else CPU_WORKLOADS):
        workload = replace(WORKLOADS[name], image_count=images or WORKLOADS[name].image_count)
        runner, jobs = BenchmarkRunner(workload), workload.build_jobs(seed)
        if dtype:
            runner.model.to(getattr(torch, dtype))
        check_seconds, engine = time_call(runner.create_engine)  # also warms up the model
        reference_jobs = jobs[: workload.reference_image_count]
        batch_size = runner.find_best_batch_size(jobs)
        reference_runs, engine_runs = [], []
        for _ in range(repeats):
            reference_runs.append(time_call(runner.run_reference, reference_jobs, batch_size))
            engine_runs.append(time_call(runner.run_engine, engine, jobs))
        reference_seconds = statistics.mean(seconds for seconds, _ in reference_runs)
        engine_seconds = statistics.mean(seconds for seconds, _ in engine_runs)
        expected, replies = reference_runs[0][1], engine_runs[0][1]
        print(
            f"{name}: {engine_seconds:.2f} s for {len(replies)} questions "
            f"(cache mode {engine.cache_mode}, check {check_seconds:.1f} s); "
            f"reference {reference_seconds:.2f} s for {len(expected)} (batch {batch_size}); "
            f"{reference_seconds / len(expected) / (engine_seconds / len(replies)):.2f}× as fast; "
            f"{sum(replies[request] == text for request, text in expected.items())} of {len(expected)} replies agree",
            flush=True,
        )


@app.command("overhead")
def measure_overhead(
    names: WorkloadNames = None, repeats: int = 7, seed: int = 1, images: int = 3, kinds: str = DEFAULT_KINDS
) -> None:
    """Time each kind of pass against a baseline pass. A kind is record, probabilities, tuned, or a reweighting."""
    for name in names or ["smolvlm", "qwen"]:
        workload = replace(WORKLOADS[name], image_count=images)
        runner, jobs = BenchmarkRunner(workload), workload.build_jobs(seed)
        engine = runner.create_engine()
        # Fix the reply length, because an intervention can change it.
        engine.stop_criteria.end_ids, engine.stop_criteria.thinking_budget = set(), 5
        timings = [
            {kind: _time_pass(runner, engine, jobs, kind) for kind in ["plain", *kinds.split()]} for _ in range(repeats)
        ]
        overheads = {
            kind: statistics.median(seconds[kind] / seconds["plain"] - 1 for seconds in timings)
            for kind in kinds.split()
        }
        print(f"{name}: " + ", ".join(f"{kind} {overhead:+.1%}" for kind, overhead in overheads.items()), flush=True)


def _time_pass(runner: BenchmarkRunner, engine: LocalEngine, jobs: list[Job], kind: str) -> float:
    recorders = [create_attention_mass_recorder(with_objects=True)] if kind == "record" else []
    changes: dict[str, Any] = {}
    if kind == "probabilities":
        changes["alternatives"] = lambda _: Alternatives(0, False, tuple(map(str, range(101))), digits)
    elif kind not in ("plain", "record"):
        changes["intervention"] = create_random_gains(runner.model) if kind == "tuned" else reweighting(kind)
    jobs = [replace(job, requests=[replace(request, **changes) for request in job.requests]) for job in jobs]
    return time_call(runner.run_engine, engine, jobs, recorders)[0]


@app.command("memory")
def compare_memory(names: WorkloadNames = None, images: int = 8) -> None:
    """Measure the peak memory of the engine and the reference loop at one batch size, each in a new process."""
    for name in names or ["smolvlm", "qwen"]:
        workload, results = replace(WORKLOADS[name], image_count=images), []
        for implementation in ("engine", "reference"):
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                peak_bytes = pool.submit(_measure_peak_bytes, workload, implementation).result()
            results.append(f"{implementation} {peak_bytes / 1e6:.0f} MB")
        print(f"{name}, {images} images: {', '.join(results)}")


def _measure_peak_bytes(workload: Workload, implementation: str) -> int:
    runner, jobs = BenchmarkRunner(workload, MEMORY_BATCH_SIZE), workload.build_jobs(seed=1)
    if implementation == "engine":
        runner.run_engine(runner.create_engine(), jobs)
    else:
        runner.run_reference(jobs, MEMORY_BATCH_SIZE)
    on_gpu = runner.model.device.type == "cuda"
    return torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


if __name__ == "__main__":
    app()
