from tests.jobs.everyday.page import PAGE, with_table
from tests.jobs.everyday.rows import GROUPS, ROWS


def test_the_docs_count_every_rows_outcome():
    assert PAGE.read_text() == with_table(PAGE.read_text()), "run python -m tests.jobs.everyday.page"


def test_no_row_hides_another_of_the_same_name():
    assert len(ROWS) == sum(map(len, GROUPS.values()))
