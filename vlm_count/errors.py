"""Errors that a user can fix, and how commands show them."""

import difflib
import io
import sys
import textwrap
from collections.abc import Callable, Iterable

MAX_CHOICES_SHOWN = 20
MAX_MESSAGE_LENGTH, MAX_CAUSE_LENGTH = 350, 150


class UserError(ValueError):
    """Bad input. The message names the cause, and commands print it without a traceback."""


def create_unknown_name_error(kind: str, name: str, choices: Iterable[object]) -> UserError:
    """Create the error for a `name` of a `kind` that is not in `choices`, with the closest match as a hint."""
    names = list(dict.fromkeys(map(str, choices)))
    hint = "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(name, names, n=1))
    listed_names = ", ".join(names[:MAX_CHOICES_SHOWN]) + (", ..." if len(names) > MAX_CHOICES_SHOWN else "")
    return UserError(f"Unknown {kind} {name!r}.{hint} Choose from: {listed_names}.")


def summarize_exception(error: BaseException) -> str:
    """Return `error` as one short line, with its root cause.

    Libraries often give the cause on a later line, or in the exception that they wrap.
    """
    message, root = _shorten_message(error, MAX_MESSAGE_LENGTH), error
    visited_ids = {id(root)}
    while root.__cause__ and id(root.__cause__) not in visited_ids:
        root = root.__cause__
        visited_ids.add(id(root))
    cause = _shorten_message(root, MAX_CAUSE_LENGTH)
    if isinstance(error, UserError) or cause.removesuffix(" ...") in message:
        return message
    return f"{message} ({cause})"


def _shorten_message(error: BaseException, width: int) -> str:
    """Truncate between words only, so that a caller can still find a secret in it to redact."""
    text = textwrap.shorten(str(error), width, placeholder=" ...", break_long_words=False, break_on_hyphens=False)
    return text if text.strip(". ") else type(error).__name__


def run_command(command: Callable[[], object]) -> None:
    """Call `command`, and exit with a message and no traceback on a `UserError` or `OSError`."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # tables hold characters that a narrow locale lacks
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        command()
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")
