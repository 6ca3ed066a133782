"""The process group that `torchrun` or `accelerate launch` started for one run. It may have a single process."""

import atexit
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from vlm_count.errors import UserError

COLLECTIVE_TIMEOUT = timedelta(hours=2)  # a lost machine closes no socket; a first download can take this long
FILE_VISIBILITY_TIMEOUT_SECONDS = 65  # NFS may cache a directory's listing for a minute


def get_world_size() -> int:
    """Return the number of processes that the launcher started, or 1 without a launcher."""
    return int(os.environ.get("WORLD_SIZE", "1")) if "MASTER_ADDR" in os.environ else 1


def get_local_rank() -> int | None:
    """Return this process's rank on its machine, or None if it is the only process."""
    return int(os.environ.get("LOCAL_RANK", "0")) if get_world_size() > 1 else None


class ProcessGroup:
    """The collective operations of a run. This base class implements them for a single process."""

    rank, size = 0, 1

    @property
    def is_main_process(self) -> bool:
        """Return whether this is rank 0."""
        return self.rank == 0

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Return the `value` of every process, by rank. It is also a barrier."""
        return [value]

    def sum_progress(self, local_count: int, finished: bool = False) -> int:
        """Return the latest known sum of every process's `local_count`. With `finished`, wait for the final sum."""
        return local_count

    def broadcast_from_rank_zero[Value](self, compute: Callable[[], Value]) -> Value:
        """Call `compute` on rank 0 only, and return its result on every rank."""
        return self.all_gather(compute() if self.is_main_process else None)[0]  # type: ignore[return-value]

    def run_main_process_first[Value](self, task: Callable[[], Value]) -> Value:
        """Call `task` on rank 0 and then on the other ranks, which reuse what it has built or downloaded."""
        result = task() if self.is_main_process else None
        self.all_gather(None)
        return result if self.is_main_process else task()  # type: ignore[return-value]

    def check_shared_directory(self, directory: Path) -> None:
        """Raise `UserError` unless every process sees the same `directory`."""
        if self.size == 1:
            return
        marker_path = directory / self.broadcast_from_rank_zero(lambda: f".shared-{uuid.uuid4().hex}")
        try:
            if self.is_main_process:
                directory.mkdir(parents=True, exist_ok=True)
                marker_path.touch()
            self.all_gather(None)
            deadline = time.monotonic() + FILE_VISIBILITY_TIMEOUT_SECONDS
            while not marker_path.exists() and time.monotonic() < deadline:
                time.sleep(0.2)
            if not all(self.all_gather(marker_path.exists())):
                raise UserError(
                    f"The machines do not share {directory}. Give --output-dir a directory that all can access."
                )
        finally:
            if self.is_main_process:
                marker_path.unlink(missing_ok=True)


class _DistributedGroup(ProcessGroup):
    """Only small messages pass between processes, so Gloo serves on GPUs too."""

    def __init__(self) -> None:
        import torch.distributed as distributed

        self._torch = distributed
        if not distributed.is_initialized():
            distributed.init_process_group("gloo", timeout=COLLECTIVE_TIMEOUT)
            atexit.register(distributed.destroy_process_group)
        self._group: Any = distributed.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self._pending_sum: tuple[Any, Any] | None = None
        self._total = 0

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Return the `value` of every process."""
        values: list[Any] = [None] * self.size
        with _report_peer_failure():
            self._torch.all_gather_object(values, value, self._group)
        return values

    def sum_progress(self, local_count: int, finished: bool = False) -> int:
        """Sum `local_count` with an asynchronous all-reduce, which also detects that a process has died."""
        import torch

        with _report_peer_failure():
            while self._pending_sum is None or finished or self._pending_sum[0].is_completed():
                if self._pending_sum:
                    self._pending_sum[0].wait()
                    self._total, finished_count = self._pending_sum[1].tolist()
                    if finished_count == self.size:
                        total, self._pending_sum, self._total = self._total, None, 0
                        return total
                sums = torch.tensor([local_count, finished])
                self._pending_sum = self._torch.all_reduce(sums, group=self._group, async_op=True), sums
                if not finished:
                    break
        return self._total


@contextmanager
def _report_peer_failure() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise UserError("Another process of this run has stopped. The same command resumes the run.") from error


def get_process_group() -> ProcessGroup:
    """Join the launcher's process group, or return a group of one."""
    return _DistributedGroup() if get_world_size() > 1 else ProcessGroup()
