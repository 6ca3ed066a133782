"""Measure the wall-clock time of a call, and the time and peak memory of a command."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any


def time_call[Result](function: Callable[..., Result], *arguments: Any) -> tuple[float, Result]:
    """Call `function` with `arguments`, and return the elapsed seconds and its result."""
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def measure_command(*arguments: object) -> tuple[float, float]:
    """Run `python` with `arguments`, and return the elapsed seconds and its peak memory in MB."""
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return time.perf_counter() - start, usage.ru_maxrss / 1024
