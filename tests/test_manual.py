"""Every link in the manual leads somewhere, and every flag that it shows exists."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.S | re.M)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        place = page.parent / path if path else page
        assert place.exists(), path
        assert not anchor or anchor in anchors(place), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/(\w+\.md)\)", prose(ROOT / "README.md")))
    assert listed == {page.name for page in PAGES[2:]}


def test_commands_have_the_flags_that_are_shown(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES).replace("\\\n", "")
    shown = {
        (command, flag)
        for command, rest in re.findall(r"^(?:\$ )?graphwright (\w+)([^#\n]*)", text, re.M)
        for flag in re.findall(r" (--[\w-]+)", rest)
    }
    helps = {command: cli(command, "--help")[1] for command in {command for command, _ in shown}}
    assert len(shown) > 20
    assert [pair for pair in shown if f"{pair[1]} " not in helps[pair[0]]] == []
