"""An ordered parallel map with bounded memory."""

import math
import os
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from itertools import count


def count_usable_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return os.process_cpu_count() or 1


class MemoryLimiter[Result]:
    """Blocks new tasks while the `get_size` of the unconsumed results adds up to `max_size` or more.

    It serves one map, which its consumer must close: Python waits for blocked workers before it exits.
    """

    def __init__(self, max_size: float, get_size: Callable[[Result], int]) -> None:
        self._max_size, self._get_size = max_size, get_size
        self._buffered_size = self._consumed_count = 0
        self._is_closed = False
        self._condition = threading.Condition()

    def run_task(self, index: int, task: Callable[[], Result]) -> Result:
        """Wait until the item at `index` may start, and call `task`."""
        with self._condition:
            while not self._can_start(index):
                if self._is_closed:
                    raise CancelledError
                self._condition.wait()
        result = task()
        with self._condition:
            self._buffered_size += self._get_size(result)
        return result

    def _can_start(self, index: int) -> bool:
        """The consumer's next item always starts, or the buffered results of later ones would cause a deadlock."""
        return self._buffered_size < self._max_size or index == self._consumed_count

    def release_result(self, result: Result) -> Result:
        """Subtract `result` from the buffered size, and return it."""
        with self._condition:
            self._buffered_size -= self._get_size(result)
            self._consumed_count += 1
            self._condition.notify_all()
        return result

    def close(self) -> None:
        """Cancel the blocked tasks."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()


def map_with_prefetch[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    workers: int,
    ahead: int | None = None,
    allowance: MemoryLimiter[Result] | None = None,
) -> Generator[Result]:
    """Map `function` over `items` in order, on `workers` threads.

    At most `ahead` items (default: two for each worker) are prefetched, within the memory limit of `allowance`.
    """
    allowance = allowance or MemoryLimiter(math.inf, lambda _: 0)
    pool = ThreadPoolExecutor(workers)
    try:
        tasks = (partial(function, item) for item in items)
        for result in pool.map(allowance.run_task, count(), tasks, buffersize=ahead or 2 * workers):
            yield allowance.release_result(result)
    finally:
        allowance.close()
        pool.shutdown(cancel_futures=True)
