"""The docs say what the code does."""

import re

import pytest

from shardguard.budget import REASONS
from tests.clusters import CHECKOUT
from tests.unit.helpers import decide

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_page_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("page", ["README.md", "docs/using.md"])
def test_the_notice_is_shown_as_it_is_printed(page):
    assert f"shardguard: {decide().lines[0]}\n" in (CHECKOUT / page).read_text()


def test_every_reason_and_variable_is_documented():
    docs = "".join(page.read_text() for page in PAGES)
    names = [*REASONS, *decide(settings="layers=env,python,driver").env]
    assert [name for name in names if f"`{name}`" not in docs] == []


def test_each_message_in_the_troubleshooting_page_is_in_the_source():
    files = [*(CHECKOUT / "spank").glob("*.c"), *(CHECKOUT / "shardguard").rglob("*.py")]
    source = "".join(path.read_text() for path in files).replace("{name}", "SHARDGUARD")
    first_cells = re.findall(
        r"^\| (`.*?) \|", (CHECKOUT / "docs/troubleshooting.md").read_text(), re.MULTILINE
    )
    messages = {message for cell in first_cells for message in re.findall(r"`(.*?)`", cell)}
    slurms_own = {"Incompatible Slurm plugin", "unrecognized option '--shardguard"}
    assert {message for message in messages if message not in source} == slurms_own
