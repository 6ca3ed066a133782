"""Read hand-written YAML files, keeping every value as text."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from vlm_count.errors import UserError, summarize_exception

MAX_YAML_BYTES = 1_000_000
# Either one number with a thousands separator, or two list items. Larger numbers exceed a design's limits.
AMBIGUOUS_NUMBER = re.compile(r"(?<!\d)[12],\d{3}(?!\d)")


@dataclass(frozen=True)
class Comment:
    """A YAML comment, which may be part of a value that was typed without quotes."""

    text: str  # including the #
    line_prefix: str  # the text before it on its line
    preceding_value: str | None  # the unquoted scalar that ends directly before it, on the same line


class _TextLoader(yaml.BaseLoader):
    """Keeps every value as text, so that `no` and `010` stay what was typed, and refuses a key that is given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Construct the mapping `node`, and reject a duplicate key."""
        mapping = super().construct_mapping(node, deep)
        keys = set()
        for key, _ in node.value:
            if key.value in keys:
                raise yaml.YAMLError(f"the key {key.value!r} is given again in line {key.start_mark.line + 1}")
            keys.add(key.value)
        return mapping

    def construct_sequence(self, node: yaml.SequenceNode, deep: bool = False) -> list[Any]:
        """Keep `1,500` in `[500, 1,500]` as one item, so that the caller can reject it as ambiguous."""
        items: list[Any] = []
        previous_end = None
        for child, item in zip(node.value, super().construct_sequence(node, deep), strict=True):
            is_adjacent = previous_end == child.start_mark.index - 1 and isinstance(item, str)
            if is_adjacent and AMBIGUOUS_NUMBER.search(f"{items[-1]},{item}"):
                items[-1] += f",{item}"
            else:
                items.append(item)
            previous_end = child.end_mark.index if isinstance(item, str) and not child.style else None
        return items


def read_yaml(path: Path) -> Any:
    """Return the file at `path` as nested dicts and lists of strings, or None if it is empty."""
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    if path.stat().st_size > MAX_YAML_BYTES:
        raise UserError(f"{path} is larger than the {MAX_YAML_BYTES:,} bytes that a YAML file may have.")
    try:
        with path.open("rb") as file:
            return yaml.load(file, _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {summarize_exception(error)}") from None


def list_comments(path: Path) -> list[Comment]:
    """Return the comments of the YAML file at `path`, up to its first lexical error, which `read_yaml` reports."""
    if not path.is_file() or path.stat().st_size > MAX_YAML_BYTES:
        return []
    comments = []
    gap_start = 0
    unquoted_value: str | None = None
    with suppress(yaml.YAMLError):
        tokens: Iterable[Any] = yaml.scan(path.read_bytes(), _TextLoader)  # the stubs make each position optional
        for token in tokens:
            source, gap_end = token.start_mark.buffer, token.start_mark.pointer
            if token.end_mark.pointer == gap_end and not isinstance(token, yaml.StreamEndToken):
                continue  # a token that the scanner inserted, which has no text
            for match in re.compile(r"#[^\r\n]*").finditer(source, gap_start, gap_end):
                line_start = source.rfind("\n", 0, match.start()) + 1
                value = unquoted_value if line_start <= gap_start else None
                comments.append(Comment(match[0], source[line_start : match.start()], value))
            gap_start = token.end_mark.pointer
            unquoted_value = token.value if isinstance(token, yaml.ScalarToken) and token.plain else None
    return comments
