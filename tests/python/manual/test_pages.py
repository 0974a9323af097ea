import pytest

from manual import pages, running

# The code blocks of the reference are signatures.
GUIDES = set(running.ROOT.glob("docs/*.md")) - set(running.ROOT.glob("docs/api*.md"))
PAGES = [running.ROOT / "README.md", *sorted(GUIDES)]


@pytest.mark.root
@pytest.mark.timeout(running.TIME_LIMIT + 30)
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(pages.blocks_of(page.read_text()))], ids=lambda page: page.name
)
def test_page(page, tmp_path):
    examples = pages.examples_of(page.read_text())
    if examples.commands:
        running.run(examples, tmp_path, emulates_gpus=page.name == "gpu.md")
