"""Parse and match the names and lists that users type."""

import re
from collections.abc import Iterable
from os import PathLike
from pathlib import Path, PureWindowsPath
from typing import Any

from vlm_count.errors import create_unknown_name_error


def normalize_name(text: object) -> str:
    """Return the form of `text` in which names are matched: "Light_Gray" becomes "light gray"."""
    return re.sub(r"[\s_]+", " ", str(text)).strip().casefold()


def find_name(kind: str, name: str, names: Iterable[str]) -> str:
    """Return the one of `names` that matches `name`, or raise a `UserError` about an unknown `kind`."""
    names_by_key = {normalize_name(candidate): candidate for candidate in names}
    if normalize_name(name) not in names_by_key:
        raise create_unknown_name_error(kind, name, names_by_key.values())
    return names_by_key[normalize_name(name)]


def get_public_name(location: str) -> str:
    """Return `location` if it is a Hub id, or else the last component of its path, since results get published."""
    if location and Path(location).expanduser().exists():
        return Path(location).expanduser().resolve().name
    is_path = re.match(r"[/~.]|\w:\\", location)  # on another machine, or since moved
    return PureWindowsPath(location).name if is_path else location


def as_list(value: Any) -> list[Any]:
    """Convert an iterable `value` to a list, and wrap any other in one. A string or a path is a single item."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | PathLike) else [value]


def parse_name_list(value: str | Iterable[str]) -> list[str]:
    """Return the names in `value`, which is an iterable or a comma-separated string."""
    return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else list(value)
