"""The rows as docs/everyday.md shows them. `python -m tests.everyday.page` writes them there."""

import re

from tests.clusters import CHECKOUT
from tests.everyday.rows import GROUPS

PAGE = CHECKOUT / "docs/everyday.md"


def with_table(text):
    lines = ["| | Job | Outcome |", "|---|---|---|"]
    for group, rows in GROUPS.items():
        for row in rows:
            heading = f"**{group}** " if row is rows[0] else ""
            lines.append(f"| {heading}| {row.job} | {row.outcome.name} |")
    before, after = re.split(r"^\| \| Job \| Outcome \|\n(?:\|.*\n)*", text, flags=re.MULTILINE)
    return before + "\n".join(lines) + "\n" + after


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text()))
