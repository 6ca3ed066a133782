"""List and render the files of docs/. A source checkout and a Space include them, and a wheel does not."""

import posixpath
import re
from collections.abc import Collection
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup

DOCS_DIRECTORY = Path(__file__).resolve().parent.parent / "docs"


def list_manual_files() -> dict[str, Path]:
    """Return the Markdown pages and images by their path relative to docs/."""
    # In site-packages, a directory named docs belongs to another distribution.
    if not (DOCS_DIRECTORY / "reference" / "leaderboard.md").is_file():
        return {}
    paths = [*DOCS_DIRECTORY.rglob("*.md"), *DOCS_DIRECTORY.rglob("*.png")]
    return {path.relative_to(DOCS_DIRECTORY).as_posix(): path for path in paths}


def render_manual_page(page_path: str) -> Markup:
    """Render the Markdown page at `page_path`, which is a key of `list_manual_files`."""
    files = list_manual_files()
    markdown = MarkdownIt("js-default")  # enables tables, and escapes raw HTML
    tokens = markdown.parse(files[page_path].read_text("utf-8"))
    for token, next_token in pairwise(tokens):
        if token.type == "heading_open":  # the pages link to the anchors that GitHub generates
            token.attrSet("id", re.sub(r"[^\w -]", "", next_token.content).lower().replace(" ", "-"))
    for token in tokens:
        _disable_unserved_links(token.children or [], page_path, files)
    return Markup(markdown.renderer.render(tokens, markdown.options, {}))


def _disable_unserved_links(tokens: list[Token], page_path: str, served_paths: Collection[str]) -> None:
    """Remove the `href` of links to repository files that are not served, such as examples and source code."""
    for token in tokens:
        if token.type == "link_open":
            url = urlsplit(str(token.attrs["href"]))
            target = posixpath.normpath(posixpath.join(posixpath.dirname(page_path), unquote(url.path)))
            if url.path and not (url.scheme or url.netloc) and target not in served_paths:
                token.attrs = {"title": f"{posixpath.normpath(f'docs/{target}')} in the source repository"}
