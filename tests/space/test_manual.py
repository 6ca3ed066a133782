"""The documentation pages, as the leaderboard serves them."""

import posixpath
import re
from urllib.parse import urlsplit

import pytest

from space import manual
from space.manual import list_manual_files, render_manual_page


@pytest.mark.slow
def test_manual_links_anchors_and_images_resolve():
    files = list_manual_files()
    pages = {path: str(render_manual_page(path)) for path in files if path.endswith(".md")}
    targets, broken_links = set(), []
    for path, page in pages.items():
        for url in map(urlsplit, re.findall(r'<(?:a href|img src)="([^"]*)"', page)):
            if not url.scheme:
                target = posixpath.normpath(posixpath.join(posixpath.dirname(path), url.path)) if url.path else path
                targets.add(target)
                if target not in files or (url.fragment and f'id="{url.fragment}"' not in pages[target]):
                    broken_links.append((path, url.geturl()))
    assert {"reference/scores.md", "images/leaderboard.png"} <= targets
    assert broken_links == []


def test_links_outside_manual_become_text(tmp_path, monkeypatch):
    (tmp_path / "reference").mkdir()
    text = "[a](../../examples/a.ipynb) [b](leaderboard.md#b) [c](https://example.org/c) [d](#d)"
    (tmp_path / "reference" / "leaderboard.md").write_text(text)
    monkeypatch.setattr(manual, "DOCS_DIRECTORY", tmp_path)
    page = str(render_manual_page("reference/leaderboard.md"))
    assert re.findall(r'href="([^"]*)"', page) == ["leaderboard.md#b", "https://example.org/c", "#d"]
    assert '<a title="examples/a.ipynb in the source repository">a</a>' in page
