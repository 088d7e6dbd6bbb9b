"""Every link in the manual leads to a file that exists, and to a heading that the file has."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def tracked(*patterns):
    names = subprocess.check_output(["git", "ls-files", "--", *patterns], cwd=ROOT, text=True).splitlines()
    return [ROOT / name for name in names]


def prose(page):
    """The page without its blocks of code, in which `#` begins no heading and `[i](x)` is no link."""
    return re.sub(r"(?ms)^ *```.*?^ *```$", "", page.read_text())


def anchors(page):
    """The names that GitHub gives to the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)$", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in target]


def resolves(link, start):
    """`start` is the file that holds the link."""
    name, _, anchor = link.partition("#")
    target = start.parent / name if name else start
    return target.exists() and (not anchor or anchor in anchors(target))


def test_links_between_pages_resolve():
    found = [(page, link) for page in tracked("*.md") for link in links(page)]
    assert found
    assert [f"{page.relative_to(ROOT)}: {link}" for page, link in found if not resolves(link, page)] == []


def test_the_source_names_only_pages_that_exist():
    sources = tracked("*.rs", "*.py", "*.h", "*.cpp", ":!tests/released")
    pattern = re.compile(r"\b(?:docs/[\w-]+|FLAGS)\.md(?:#[\w-]+)?")
    found = [(source, link) for source in sources for link in pattern.findall(source.read_text())]
    assert found
    readme = ROOT / "README.md"
    assert [f"{source.relative_to(ROOT)}: {link}" for source, link in found if not resolves(link, readme)] == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert set(tracked("docs/*.md")) - listed == set()


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# PyTorch's `rules`\n\n```sh\n# A comment\n```\n")
    assert resolves("#pytorchs-rules", page) and resolves("page.md#pytorchs-rules", page)
    assert not resolves("#a-comment", page) and not resolves("other.md", page)
