"""CI sets SHARDGUARD_TEST_QUICK, and leaves out the slow variants of what other tests show."""

import os

import pytest

slow = pytest.mark.skipif(
    bool(os.environ.get("SHARDGUARD_TEST_QUICK")), reason="SHARDGUARD_TEST_QUICK is set"
)
