"""Progress bars and terminal-safe text. Progress goes to stderr, so that stdout holds only results."""

import math
import sys
from collections.abc import Iterable

from tqdm.auto import tqdm

LOG_INTERVAL_SECONDS = 10
MAX_LOG_LINES = 100


def create_progress_bar(
    label: str, total: int, unit: str, done: int = 0, items: Iterable[object] | None = None, shown: bool = True
) -> tqdm:
    """Create a progress bar, which updates rarely when stderr is a log file.

    Args:
        label: The text before the bar.
        total: The number of items.
        unit: The name of one item.
        done: The number of items that are already complete.
        items: An iterable that advances the bar as it is consumed.
        shown: Whether to display the bar.
    """
    # Work arrives in bursts, so only the overall mean rate gives a stable estimate of the remaining time.
    interval, step = (0.1, 1) if sys.stderr.isatty() else (LOG_INTERVAL_SECONDS, max(1, total // MAX_LOG_LINES))
    return tqdm(
        items,
        label,
        total=total,
        initial=done,
        unit=unit,
        smoothing=0,
        mininterval=interval,
        miniters=step,
        maxinterval=math.inf,
        disable=not shown,
    )


def sanitize_text(text: object) -> str:
    """Return `text` on one line and without terminal control codes."""
    return "".join(char if char.isprintable() else " " for char in str(text))
