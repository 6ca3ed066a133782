"""Write docs/reference/api.md from the docstrings of the exported names: `python docs/generate_api_reference.py`.

The packages are imported, not parsed, because some docstrings get their `Keyword Args:` at import time.
"""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

PACKAGES = ("eval", "dataset_builder", "space")
API_PAGE = Path(__file__).parent / "reference" / "api.md"
MAX_SIGNATURE_WIDTH = 110
INTRODUCTION = """\
# Python API

These are the names that the packages export, as in `from eval import evaluate_model`. Invalid input raises
`vlm_count.errors.UserError`. To change this page, edit the docstrings and run `python docs/generate_api_reference.py`.\
"""
CONSTANT_DESCRIPTIONS = {"eval.MRCE_METRIC": "The path that `evaluate.load` takes to load [MRCE](scores.md#metrics)."}
TABLE_HEADERS = {
    griffe.DocstringSectionKind.parameters: "argument",
    griffe.DocstringSectionKind.other_parameters: "keyword argument",
    griffe.DocstringSectionKind.attributes: "attribute",
}


def get_exports(package_name: str) -> dict[str, Any]:
    """Return the objects in the `__all__` of `package_name`, by qualified name."""
    package = importlib.import_module(package_name)
    return {f"{package_name}.{name}": getattr(package, name) for name in sorted(package.__all__, key=str.lower)}


def parse_docstring(export: Any) -> list[griffe.DocstringSection]:
    """Return the sections of the Google-style docstring of `export`."""
    docstring = griffe.Docstring(inspect.getdoc(export) or "")
    return docstring.parse("google", warnings=False, returns_multiple_items=False, returns_named_value=False)


def format_signature(name: str, export: Any) -> str:
    """Format the call `name(...)` with the parameters and defaults of `export`, without type annotations."""
    parameters = inspect.signature(export).parameters.values()
    signature = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    text = signature.format(max_width=MAX_SIGNATURE_WIDTH - len(name))
    return name + re.sub(r"(Posix|Windows)Path\(", "Path(", text)


def format_section(section: griffe.DocstringSection) -> str:
    """Format one docstring `section` as Markdown."""
    if section.kind is griffe.DocstringSectionKind.text:
        return str(section.value)
    if header := TABLE_HEADERS.get(section.kind):
        rows = [f"| `{item.name}` | {join_lines(item.description).replace('|', r'\|')} |" for item in section.value]
        return "\n".join([f"| {header} | meaning |", "|---|---|", *rows])
    if section.kind is griffe.DocstringSectionKind.raises:
        return "\n\n".join(f"**Raises `{item.annotation}`:** {join_lines(item.description)}" for item in section.value)
    if section.kind in (griffe.DocstringSectionKind.returns, griffe.DocstringSectionKind.yields):
        return f"**{section.kind.value.capitalize()}:** {join_lines(section.value[0].description)}"
    raise ValueError(f"Unsupported docstring section {section.kind.value!r}. Add it to format_section.")


def join_lines(text: str) -> str:
    """Return `text` on one line."""
    return " ".join(text.split())


def iter_blocks() -> Iterator[str]:
    """Yield the page's Markdown blocks in order."""
    yield INTRODUCTION
    for package_name in PACKAGES:
        yield f"## `{package_name}`"
        for qualified_name, export in get_exports(package_name).items():
            yield f"### `{qualified_name}`"
            if not callable(export):
                yield CONSTANT_DESCRIPTIONS[qualified_name]
                continue
            yield f"```text\n{format_signature(qualified_name.partition('.')[2], export)}\n```"
            yield from map(format_section, parse_docstring(export))


def render_page() -> str:
    """Return the text of the API reference."""
    return "\n\n".join(iter_blocks()) + "\n"


if __name__ == "__main__":
    API_PAGE.write_text(render_page(), encoding="utf-8")
