"""The rows as docs/testing.md sums them up. `python -m tests.jobs.everyday.page` writes them there."""

import re
from collections import Counter

from tests.helpers.clusters import CHECKOUT
from tests.jobs.everyday.rows import GROUPS

PAGE = CHECKOUT / "docs/testing.md"


def _outcomes(rows):
    counts = Counter(row.outcome.name for row in rows)
    return "; ".join(f"{name}: {count}" for name, count in counts.items())


def with_table(text):
    lines = ["| Scripts | Outcomes |", "|---|---|"]
    lines += [f"| {group} | {_outcomes(rows)} |" for group, rows in GROUPS.items()]
    before, after = re.split(r"^\| Scripts \| Outcomes \|\n(?:\|.*\n)*", text, flags=re.MULTILINE)
    return before + "\n".join(lines) + "\n" + after


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text()))
