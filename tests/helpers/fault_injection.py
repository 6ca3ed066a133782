"""Run a command in a child process, and kill it at a given moment. Children fork from a server that has the imports."""

import importlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

import pytest

from dataset_builder.configs import CONFIGS
from tests.conftest import use_hub

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        *(__name__, "dataset_builder.cli", "eval.cli", "eval.runs.evaluate", "eval.engine.factory"),
        *("eval.reports.comparison", "eval.reports.summary", "eval.analysis.diagnose.api", "eval.analysis.tune.api"),
        *(f"transformers.models.qwen2_5_vl.{kind}_qwen2_5_vl" for kind in ("modeling", "processing")),
        *(f"transformers.models.qwen2_vl.{kind}_processing_qwen2_vl" for kind in ("image", "video")),
    ]
)


def shrink_main_to_one_count(monkeypatch):
    """Reduce the main config to one layout, since a command runs once for each of its writes."""
    monkeypatch.setitem(CONFIGS, "main", replace(CONFIGS["main"], layouts={3: 1}))


@contextmanager
def fork_process(function, *arguments):
    """Call `function` in a child of the fork server, and kill the child on exit if it is still running."""
    child = CONTEXT.Process(target=function, args=arguments)
    child.start()
    try:
        yield child
    finally:
        child.kill()
        child.join()


def run_main(package, arguments):
    """Run `python -m package` with `arguments` in this process."""
    sys.argv = [package, *map(str, arguments)]
    importlib.import_module(f"{package}.cli").main()


def run_until_killed(package, arguments, directory, hub_url=None, seconds=None, step=None):
    """Run `python -m package`, and return whether it finished before it was killed.

    It is killed after `seconds`, or before its `step`th write under `directory`, or connection if `hub_url` is given.
    """
    with fork_process(_run_with_faults, package, arguments, directory, hub_url, seconds, step) as child:
        child.join()
    assert child.exitcode in (0, -signal.SIGKILL)
    return child.exitcode == 0


def measure_duration(*arguments, **options):
    """Return the seconds that `run_until_killed` takes with no fault, excluding the start of the fork server."""
    with fork_process(int) as child:
        child.join()
    start = time.monotonic()
    assert run_until_killed(*arguments, **options)
    return time.monotonic() - start


def _kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def _run_with_faults(package, arguments, directory, hub_url, seconds, step):
    patch, steps = pytest.MonkeyPatch(), count()
    if "diagnose" not in arguments:  # which needs more counts, and draws only those that it is given
        shrink_main_to_one_count(patch)
    if hub_url:
        use_hub(patch, hub_url, directory)

    def handle_audit_event(event, details):
        opens_for_writing = event == "open" and isinstance(details[2], int) and details[2] & (os.O_WRONLY | os.O_RDWR)
        is_write = opens_for_writing or event in ("os.rename", "os.remove", "os.mkdir")
        is_step = event == "socket.connect" if hub_url else is_write and str(directory) in str(details[0])
        if is_step and next(steps) == step:
            _kill_self()

    sys.addaudithook(handle_audit_event)
    if seconds is not None:
        timer = threading.Timer(seconds, _kill_self)
        timer.daemon = True
        timer.start()
    run_main(package, arguments)
