"""Every link between files leads somewhere. `make docs` also checks those of the site."""

import os
import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[3]
# While an sdist is being built, a copy of the sources comes and goes in hvdcpp-VERSION.
NOT_SOURCES = r"build|dist|hvdcpp-[\d.]+|__pycache__|.*\.egg-info|\.(?!ci|github).*"
MARKDOWN = MarkdownIt().enable("table")


def project_files():
    for folder, children, names in os.walk(ROOT):
        children[:] = [child for child in children if not re.fullmatch(NOT_SOURCES, child)]
        yield from (Path(folder, name) for name in names if Path(folder, name).is_file())


def anchors_of(page):
    """As GitHub makes them from the headings."""
    tokens, seen = MARKDOWN.parse(page.read_text()), Counter()
    for opening, heading in zip(tokens, tokens[1:]):
        if opening.type == "heading_open":
            text = "".join(part.content for part in heading.children)
            slug = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1


def links_of(page):
    for token in MARKDOWN.parse(page.read_text()):
        for part in token.children or ():
            link = urlsplit(part.attrGet("href") or part.attrGet("src") or "")
            if part.type in ("link_open", "image") and not link.scheme:
                yield page, page.parent / unquote(link.path) if link.path else page, unquote(link.fragment)


def mentions_in(source, root):
    """The pages that a comment, a docstring, a message or a page names by their path."""
    for name, anchor in re.findall(r"(?<![\w/])(docs/[\w-]+\.md)(?:#([\w-]+))?", source.read_text("latin-1")):
        yield source, root / name, anchor


def broken(links):
    anchors = {}
    for source, target, anchor in links:
        if anchor and target.is_file() and target not in anchors:
            anchors[target] = set(anchors_of(target))
        if not target.exists() or (anchor and anchor not in anchors.get(target, ())):
            yield f"{source}: {target.name}#{anchor}".removesuffix("#")


def test_the_links_of_all_markdown_files():
    pages = [path for path in project_files() if path.suffix == ".md"]
    assert ROOT / "README.md" in pages
    assert list(broken(link for page in pages for link in links_of(page))) == []


def test_the_pages_that_the_sources_name():
    sources = [path for path in project_files() if path != Path(__file__).resolve()]
    mentions = [mention for source in sources for mention in mentions_in(source, ROOT)]
    assert mentions
    assert list(broken(mentions)) == []


def test_a_missing_page_picture_or_heading_is_found(tmp_path):
    page = tmp_path / "docs/a.md"
    page.parent.mkdir()
    page.write_text(
        "# The `--x` flag?\n# Twice\n# Twice\n"
        "[good](#the---x-flag) [good](a.md#twice-1) `[code](no.md)` docs/a.md#twice docs/c.md\n\n"
        "| a |\n| - |\n| [bad](b.md) ![bad](b.png) [bad](#twice-2) |\n"
    )
    found = broken([*links_of(page), *mentions_in(page, tmp_path)])
    assert [line.rpartition(" ")[2] for line in found] == ["b.md", "b.png", "a.md#twice-2", "c.md"]
