"""The manual: its code runs, and its links lead somewhere."""

import re

import pytest

import jplace
from tests.processes import run
from tests.support import ROOT, library


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if python_blocks(page)
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page, tmp_path):
    """A page's blocks run as one program; a line that ends in `# -> text` must print that."""
    source = "\n".join(python_blocks(page))
    for name in re.findall(r"^(?:import|from) (orbax|flax|grain|optax)", source, re.MULTILINE):
        library({"orbax": "orbax.checkpoint", "flax": "flax.nnx"}.get(name, name))
    (tmp_path / "page.py").write_text(source)
    printed = run("page.py", cwd=tmp_path).stdout.splitlines()
    expected = re.findall(r"# -> (.*)", source)
    assert [line for line in printed if line in expected] == expected


def anchors(page):
    """As GitHub makes them from headings."""
    text = re.sub(r"\]\([^)]*\)", "", page.read_text())
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_in_the_docs_lead_somewhere():
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("tools/*/*.md")):
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken


def test_the_settings_page_lists_every_setting():
    page = (ROOT / "docs" / "settings.md").read_text()
    assert re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE) == list(jplace.settings())


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in ROOT.glob("docs/*.md")) <= 13_000
