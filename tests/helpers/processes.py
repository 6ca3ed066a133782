"""Subprocesses and loopback ports for tests."""

import os
import socket
import subprocess
from contextlib import contextmanager

import psutil


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def build_cpu_environment():
    """Return the variables that keep a process on one CPU thread, and its collectives on the loopback interface."""
    loopback_interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": loopback_interface}


@contextmanager
def launch_processes(*commands):
    """Start `commands` with piped output, and kill any that is still running on exit, with its children."""
    environment = os.environ | build_cpu_environment()
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": environment}
    processes = [psutil.Popen(list(map(str, command)), **options) for command in commands]
    try:
        yield processes
    finally:
        for process in processes:
            if process.poll() is None:
                for member in [*process.children(recursive=True), process]:
                    member.kill()
