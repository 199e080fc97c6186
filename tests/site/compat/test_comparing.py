"""The comparison itself can fail."""

import pytest

from tests.site.compat.comparing import Growing, Words, losses


@pytest.mark.parametrize(
    ("old", "new", "kept"),
    [
        ({"a": 1}, {"a": 1, "b": 2}, True),
        ({"a": 1}, {"b": 1}, False),
        ({"a": {"b": 1}}, {"a": {"b": 2}}, False),
        ({"a": None}, {"a": "set"}, False),
        (True, 1, False),
        ([{"a": 1}], [{"a": 1, "b": 2}], True),
        ([1], [1, 2], False),
        (Growing([1, 3]), [1, 2, 3], True),
        (Growing([1, 3]), [3, 1], False),
        (Growing([1, 1]), [1], False),
        (Words("step=0 gpu=0"), "step=0 view=1 gpu=0", True),
        (Words("step=0 gpu=0"), "step=0 gpu=0 gpu=1", False),
        (Words("cap=1M"), "cap=2M", False),
        (Words("cap=1M"), None, False),
    ],
)
def test_additions_pass_and_losses_do_not(old, new, kept):
    assert (losses(old, new) == []) == kept
