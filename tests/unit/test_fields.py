"""The launch path's stand-in for a dataclass."""

import pytest

from shardguard.fields import Fields


class Card(Fields):
    name: str
    shards: int = 4


class NumberedCard(Card):
    index: int = 0


class PlainCard(Card):
    pass


@pytest.mark.parametrize(
    ("made", "expected"),
    [
        (Card("t4"), {"name": "t4", "shards": 4}),
        (Card(shards=2, name="t4"), {"name": "t4", "shards": 2}),
        (NumberedCard("t4", 2, 1), {"name": "t4", "shards": 2, "index": 1}),
        (PlainCard("t4", 2), {"name": "t4", "shards": 2}),
    ],
)
def test_an_instance_holds_every_field_in_order_with_the_inherited_ones_first(made, expected):
    assert list(vars(made).items()) == list(expected.items())


def test_a_field_given_twice_is_refused():
    with pytest.raises(TypeError):
        Card("t4", name="a100")


def test_a_changed_copy_keeps_its_class_and_leaves_the_original_alone():
    card = NumberedCard("t4")
    copy = card.changed(index=1)
    assert (type(copy), copy.name, copy.index, card.index) == (NumberedCard, "t4", 1, 0)
