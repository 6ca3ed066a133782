"""The generated API reference, and the docstrings that it is generated from."""

import inspect

import pytest

from docs.generate_api_reference import API_PAGE, PACKAGES, TABLE_HEADERS, get_exports, parse_docstring, render_page


def test_api_reference_is_current():
    assert API_PAGE.read_text(encoding="utf-8") == render_page(), "Run `python docs/generate_api_reference.py`."


@pytest.mark.parametrize("package_name", PACKAGES)
def test_exports_document_their_arguments(package_name):
    exports = {name: export for name, export in get_exports(package_name).items() if callable(export)}
    assert exports
    undocumented = []
    for name, export in exports.items():
        sections = [section for section in parse_docstring(export) if section.kind in TABLE_HEADERS]
        documented = {item.name.lstrip("*") for section in sections for item in section.value if item.description}
        undocumented += [f"{name}({key})" for key in inspect.signature(export).parameters if key not in documented]
    assert undocumented == []
