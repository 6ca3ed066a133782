"""Time one run of the whole grid against `GOAL_SECONDS`. Lines are printed incrementally, for `gpu_check`."""

import math
import sys
import time
from collections.abc import Iterator
from itertools import takewhile

import torch

from benchmarks.engine import BenchmarkRunner
from benchmarks.timing import time_call
from benchmarks.workloads import WORKLOADS, Workload
from eval.engine.types import Job
from vlm_count.errors import summarize_exception

GOAL_SECONDS, GOAL_QUESTION_COUNT = 60, 10_000
INFERENCE_TIMEOUT_SECONDS = 120  # a slower GPU is timed on the questions that it completes
IMAGES_PER_REFERENCE_IMAGE = 30  # so that the reference loop also finishes in time on a slow GPU


def run_goal_benchmark(workload: Workload) -> Iterator[str]:
    """Run `workload`, and yield the report's lines. Raise `RuntimeError` at the end if prefix caching was rejected."""
    runner, jobs = BenchmarkRunner(workload), workload.build_jobs(seed=1)
    model = runner.model
    yield f"model: Qwen2.5-VL's shape, {model.num_parameters() / 1e9:.2f} billion random weights in {model.dtype}"
    check_seconds, engine = time_call(runner.create_engine)
    yield f"self-check: {engine.self_check}; cache mode {engine.cache_mode}; {check_seconds:.1f} s"
    seconds, replies = time_call(runner.run_engine, engine, _iter_until_timeout(jobs, INFERENCE_TIMEOUT_SECONDS))
    yield f"benchmark: {format_goal_result(len(replies), seconds)}"
    if model.device.type == "cuda":
        yield f"peak memory: {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"
    reference_jobs = jobs[: math.ceil(len(replies) / workload.prompts_per_image / IMAGES_PER_REFERENCE_IMAGE)]
    batch_size = runner.find_best_batch_size(reference_jobs)
    reference_seconds, expected = time_call(runner.run_reference, reference_jobs, batch_size)
    speedup = (reference_seconds / len(expected)) / (seconds / len(replies))
    match_count = sum(replies[request] == text for request, text in expected.items())
    yield (
        f"reference loop: {len(expected)} questions in {reference_seconds:.1f} s at batch {batch_size}, so the engine "
        f"is {speedup:.1f} times as fast; {match_count} replies agree (rounding flips the near ties of random weights)"
    )
    if engine.cache_mode != "prefix":
        raise RuntimeError(f"The self-check rejected the cache mode prefix, and selected {engine.cache_mode}.")


def format_goal_result(question_count: int, seconds: float) -> str:
    """Extrapolate `seconds` for `question_count` questions to `GOAL_QUESTION_COUNT`, and state if it meets the goal."""
    total_seconds = seconds * GOAL_QUESTION_COUNT / question_count
    result = f"{question_count:,} questions in {seconds:.1f} s"
    if question_count != GOAL_QUESTION_COUNT:
        result += f", so about {total_seconds:.0f} s for {GOAL_QUESTION_COUNT:,}"
    return (
        f"{result}; the goal of {GOAL_SECONDS} s on an H100 is {'met' if total_seconds <= GOAL_SECONDS else 'not met'}"
    )


def _iter_until_timeout(jobs: list[Job], timeout_seconds: float) -> Iterator[Job]:
    deadline = time.monotonic() + timeout_seconds
    return takewhile(lambda _: time.monotonic() < deadline, jobs)


if __name__ == "__main__":
    try:
        for line in run_goal_benchmark(WORKLOADS[sys.argv[1]]):
            print(line)
    except Exception as error:  # the report quotes the last line, which in a CUDA traceback is only generic advice
        sys.exit(f"{type(error).__name__}: {summarize_exception(error)}")
