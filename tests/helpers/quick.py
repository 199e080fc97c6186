"""CI sets SHARDGUARD_TEST_QUICK, and leaves out the slow variants of what other tests show."""

import os

import pytest

QUICK = bool(os.environ.get("SHARDGUARD_TEST_QUICK"))
slow = pytest.mark.skipif(QUICK, reason="SHARDGUARD_TEST_QUICK is set")
