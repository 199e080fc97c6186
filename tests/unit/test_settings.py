import re

import pytest

from shardguard.errors import SettingError
from shardguard.settings import DECLARED, Settings
from shardguard.sizes import describe, parse_size
from tests.helpers.clusters import CHECKOUT


@pytest.mark.parametrize(
    ("text", "mib"),
    [("512M", 512), ("512", 512), ("0", 0), ("1.5G", 1536), ("10GiB", 10240), ("10gb", 10240), ("2048K", 2)],
)
def test_sizes_are_in_powers_of_1024(text, mib):
    assert parse_size(text) == mib << 20


@pytest.mark.parametrize(
    "text", ["", "G", "-1", "1e3", "1,5G", "10B", "10GG", "1.2.3", "nan", "١٢", "9" * 100000]
)
def test_anything_else_is_no_size(text):
    with pytest.raises(ValueError, match="expected a size"):
        parse_size(text)


@pytest.mark.parametrize(
    ("mib", "text"), [(3584, "3.5 GiB"), (256, "256 MiB"), (10240, "10 GiB"), (2047, "1.99 GiB")]
)
def test_a_size_is_never_shown_larger_than_it_is(mib, text):
    assert describe(mib << 20) == text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("Mode=report", "did you mean mode"),
        ("= report", "key=value, with no spaces"),
        ("mode=off", "expected enforce or report"),
        ("layers=", "expected one or more of env,python,driver"),
        ("exempt_users='a,b'", "no quotes"),
        ("exempt_users=a exempt_users=b", "given twice"),
        ("gpu_memory=a100:80G,A100:40G", "two values for 'a100'"),
        ("gpu_memory=0", "more than 0"),
        ("shards_per_gpu=1.5", "whole number"),
        ("timeout=1e9", "expected seconds"),
        ("state_dir=/", "a folder of its own"),
    ],
)
def test_a_bad_word_is_named_with_its_remedy(words, message):
    with pytest.raises(SettingError, match=message):
        Settings(words.split())


def test_the_docs_list_every_setting_as_it_is_declared():
    rows = re.findall(
        r"^\| `(\w+)` \| (?:`(.*?)` )?\| (.*) \|$", (CHECKOUT / "docs/settings.md").read_text(), re.M
    )
    assert rows == [(key, setting.default, setting.help) for key, setting in DECLARED.items()]
