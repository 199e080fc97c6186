"""The docs say what the code does."""

import ast
import re

import pytest

from shardguard.budget import REASONS
from tests.helpers.clusters import CHECKOUT
from tests.unit.helpers import decide

README = CHECKOUT / "README.md"
PAGES = [*sorted(CHECKOUT.glob("C*.md")), README, *sorted((CHECKOUT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_page_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    unlisted = [page for page in PAGES if f"({page.relative_to(CHECKOUT)})" not in README.read_text()]
    assert unlisted == [README]


@pytest.mark.parametrize("page", ["README.md", "docs/using.md"])
def test_the_notice_is_shown_as_it_is_printed(page):
    assert f"shardguard: {decide().lines[0]}\n" in (CHECKOUT / page).read_text()


@pytest.mark.parametrize("page", ["README.md", "docs/installing.md"])
def test_the_line_that_a_site_copies_leaves_the_layers_alone(page):
    lines = re.findall(r"^ +optional \S*spank_shardguard.so(.*)", (CHECKOUT / page).read_text(), re.MULTILINE)
    assert lines and not any("layers=" in settings for settings in lines)


def test_every_reason_and_variable_is_documented():
    docs = "".join(page.read_text() for page in PAGES)
    names = [*REASONS, *decide().env]
    assert [name for name in names if f"`{name}`" not in docs] == []


def python_strings(path):
    """Its string literals other than docstrings. In an f-string, a field stays as `{expression}`."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.JoinedStr):
            parts = (
                p.value if isinstance(p, ast.Constant) else f"{{{ast.unparse(p.value)}}}" for p in node.values
            )
            yield "".join(parts)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            yield node.value


def c_strings(path):
    """Its string literals, with adjacent ones joined. Comments and characters are matched to skip them."""
    literal = r'"(?:[^"\\\n]|\\.)*"'
    tokens = re.findall(rf"/\*.*?\*/|'(?:[^'\\\n]|\\.)'|((?:{literal}\s*)+)", path.read_text(), re.DOTALL)
    return ["".join(part[1:-1] for part in re.findall(literal, token)) for token in tokens if token]


def test_each_listed_message_is_a_string_in_the_source():
    strings = [text for path in (CHECKOUT / "shardguard").rglob("*.py") for text in python_strings(path)]
    for folder in ("spank", "guard"):
        strings += [text for path in (CHECKOUT / folder).glob("*.[ch]") for text in c_strings(path)]
    source = "\n".join(strings).replace("ignoring {name}", "ignoring SHARDGUARD")
    first_cells = re.findall(r"^\| (`.*?) \|", (CHECKOUT / "docs/messages.md").read_text(), re.MULTILINE)
    messages = {message for cell in first_cells for message in re.findall(r"`(.*?)`", cell)}

    def is_in_source(message):
        return re.search(".*".join(map(re.escape, message.strip("…").split("…"))), source)

    from_slurm_and_ld_so = {
        "Incompatible Slurm plugin",
        "unrecognized option '--shardguard",
        "from LD_PRELOAD cannot be preloaded",
    }
    assert {message for message in messages if not is_in_source(message)} == from_slurm_and_ld_so


def test_no_other_page_has_a_table_of_messages():
    assert [page.name for page in PAGES if "\n| Message |" in page.read_text()] == ["messages.md"]


def installs_by_name(text):
    """Whether it gives pip our bare name, in a command or in prose. A path or a URL is fine."""
    flat = re.sub(r"\\f[BIRP]|^\.[BIR]+ |[`'\"\\]", "", text, flags=re.MULTILINE)  # Markdown and roff
    return bool(re.search(r"\bpip[3x]?\s+install\s+(-\S+\s+)*shardguard(?![\w/-])", flat))


@pytest.mark.parametrize(
    ("text", "by_name"),
    [
        ("pip install shardguard", True),
        ("`pip install` shardguard into the job's environment", True),
        (".B pip3 install \\-\\-user\n.I shardguard==0.1", True),
        ("pip install dist/shardguard-*.whl", False),
        ("pip install shardguard-0.1.0.tar.gz", False),
    ],
)
def test_advice_to_install_by_name_is_recognised(text, by_name):
    assert installs_by_name(text) == by_name


def test_no_page_advises_installing_by_name_which_would_fetch_another_project():
    pages = [*PAGES, *(CHECKOUT / "packaging/man").iterdir()]
    assert [page.name for page in pages if installs_by_name(page.read_text())] == []
