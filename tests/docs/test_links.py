"""Links, anchors and paths in the manual, and the names of its pages in the code."""

import re

import pytest
from manual import PAGES, ROOT, prose


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", text) if "://" not in link]


def resolves(folder, link):
    path, _, anchor = link.partition("#")
    target = folder / path
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES)
def test_every_link_and_anchor_resolves(page):
    path = ROOT / page
    assert [link for link in links(page) if not resolves(path.parent, path.name * (link[0] == "#") + link)] == []


def test_every_page_can_be_reached_from_the_readme():
    reached, waiting = set(), [ROOT / "README.md"]
    while waiting:
        if (page := waiting.pop().resolve()) not in reached and page.suffix == ".md" and page.exists():
            reached.add(page)
            waiting += [page.parent / link.partition("#")[0] for link in links(page)]
    assert [page for page in PAGES if (ROOT / page).resolve() not in reached] == []


def test_the_pages_that_the_code_names_exist():
    sources = [path for ending in ("py", "toml", "html") for path in (ROOT / "src").rglob(f"*.{ending}")]
    named = [(path, re.findall(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?", path.read_text())) for path in sources]
    assert sum(len(links) for _, links in named) > 10
    assert [f"{path}: {link}" for path, links in named for link in links if not resolves(ROOT, link)] == []


def test_the_architecture_names_each_package_and_only_files_that_exist():
    package = ROOT / "src" / "samebits"
    rows = re.findall(
        r"^\| (`.*?) \| (.*) \|$",
        prose("docs/architecture.md").partition("## Packages")[2].partition("\n## ")[0],
        re.MULTILINE,
    )
    described = {name: text for names, text in rows for name in re.findall(r"`(\w+)`", names)}
    assert set(described) == {path.parent.name for path in package.glob("*/*.py")}
    for name, text in described.items():
        for part in re.findall(r"`([\w/]+(?:\.py|/))`", text):
            assert (package / name / part).exists(), f"{name}/{part}"
