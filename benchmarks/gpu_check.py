"""`make gpu-check`: run the GPU tests and the 7B benchmark offline, and write a report without personal data."""

import getpass
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Annotated
from xml.etree import ElementTree

import torch
import typer

from eval.models.devices import describe_cuda_failure
from vlm_count.threads import count_usable_cores

ROOT = Path(__file__).parent.parent
TEST_TIMEOUT_SECONDS, BENCHMARK_TIMEOUT_SECONDS = 240, 330
GPU_TEST_FILE = "tests/acceptance/test_gpu.py"
LIBRARIES = ("vlm-count", "torch", "transformers", "accelerate")
MAX_FAILURES_SHOWN, MAX_FAILURE_LENGTH = 8, 240


@dataclass(frozen=True)
class ReportSection:
    """The report lines of one step, and whether it passed."""

    lines: list[str]
    passed: bool


def main(
    report: Path = Path("results/gpu-check.txt"),
    rehearse: Annotated[bool, typer.Option(help="Run every step on the CPU, with a small model.")] = False,
) -> None:
    """Run the GPU tests and the benchmark, and write the results to --report."""
    if not (rehearse or torch.cuda.is_available()):
        sys.exit(f"CUDA is not available, so nothing was checked: {describe_cuda_failure()}")
    report.parent.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    if rehearse:
        environment |= {"CUDA_VISIBLE_DEVICES": "", "VLM_COUNT_TEST_DEVICE": "cpu"}
    print(f"Running the GPU tests, for at most {TEST_TIMEOUT_SECONDS} s.", file=sys.stderr)
    tests = run_tests(ROOT / GPU_TEST_FILE, environment)
    print(f"Running the benchmark, for at most {BENCHMARK_TIMEOUT_SECONDS} s.", file=sys.stderr)
    benchmark = run_benchmark("rehearsal" if rehearse else "qwen-7b", environment)
    gpu = "none: this is a rehearsal on the CPU" if rehearse else describe_gpu()
    lines = ["vlm-count GPU check", f"versions: {describe_versions()}", f"card: {gpu}", *tests.lines, *benchmark.lines]
    text = "".join(f"{line}\n" for line in lines)
    report.write_text(text, encoding="utf-8")
    print(text)
    print(f"Please send us {report}.", file=sys.stderr)
    if not (tests.passed and benchmark.passed):
        sys.exit(1)


def describe_versions() -> str:
    """Return the versions of Python, `LIBRARIES` and CUDA, the operating system and the core count."""
    versions = [f"Python {platform.python_version()}"]
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    return f"{', '.join(versions)}, CUDA {torch.version.cuda}; {platform.system()}, {count_usable_cores()} cores"


def describe_gpu() -> str:
    """Return the name, memory, compute capability and driver version of the first GPU."""
    device = torch.cuda.get_device_properties(0)
    return (
        f"{device.name}, {device.total_memory / 2**30:.0f} GiB, compute capability {device.major}.{device.minor}, "
        f"driver {_get_driver_version()}; the first of {torch.cuda.device_count()}"
    )


def _get_driver_version() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout.split()[0]
    except OSError, subprocess.SubprocessError, IndexError:
        return "unknown"


def run_tests(file: Path, environment: dict[str, str]) -> ReportSection:
    """Run pytest on `file` with the variables in `environment`, and summarise the results."""
    with tempfile.TemporaryDirectory() as directory:
        results = Path(directory, "results.xml")
        _, failure = _run_module(
            ["pytest", "-q", str(file), f"--junitxml={results}"], environment, TEST_TIMEOUT_SECONDS
        )
        cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
    if not cases:
        return ReportSection([f"tests: FAILED to finish: {failure}"], passed=False)
    counts, failures = Counter[str](), []
    for case in cases:
        if problems := [*case.findall("failure"), *case.findall("error")]:
            counts["FAILED"] += 1
            failures.append(f"  {case.get('name')}: {_format_failure(problems[0].get('message', ''))}")
        else:
            counts["skipped" if case.findall("skipped") else "passed"] += 1
    outcome = ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items()))
    return ReportSection(
        [f"tests: {outcome}", *failures[:MAX_FAILURES_SHOWN]], passed=not failure and "passed" in counts
    )


def run_benchmark(workload_name: str, environment: dict[str, str]) -> ReportSection:
    """Run `benchmarks.goal` on `workload_name` with the variables in `environment`."""
    output, failure = _run_module(["benchmarks.goal", workload_name], environment, BENCHMARK_TIMEOUT_SECONDS)
    lines = [redact_text(line) for line in output.splitlines()]
    return ReportSection([*lines, f"benchmark: FAILED: {failure}"] if failure else lines, passed=not failure)


def _run_module(module: list[str], environment: dict[str, str], timeout_seconds: float) -> tuple[str, str | None]:
    """Return the stdout and the failure reason, if any. A subprocess isolates the report from a crash or a hang."""
    command = [sys.executable, "-u", "-m", *module]
    try:
        process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, timeout=timeout_seconds)
    except subprocess.TimeoutExpired as expired:
        return (expired.stdout or b"").decode(errors="replace"), f"stopped after {timeout_seconds} s"
    output, errors = process.stdout.decode(errors="replace"), process.stderr.decode(errors="replace")
    sys.stderr.write(errors)
    if not process.returncode:
        return output, None
    last_line = (errors or output).strip().rpartition("\n")[2]
    return output, f"exit code {process.returncode}: {_format_failure(last_line)}"


def _format_failure(message: str) -> str:
    return redact_text(" ".join(message.split()))[:MAX_FAILURE_LENGTH]


def redact_text(text: str) -> str:
    """Replace the file paths, host name and user name in `text` with placeholders."""
    text = re.sub(r"""(?<!\w)(?:[A-Za-z]:|~)?[/\\][^\s'"]+""", "PATH", text)
    names = [platform.node()]
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.append(getpass.getuser())
    for name in filter(None, names):
        text = re.sub(rf"\b{re.escape(name)}\b", "NAME", text)
    return text


if __name__ == "__main__":
    typer.run(main)
