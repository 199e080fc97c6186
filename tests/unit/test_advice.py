"""The arithmetic of advice."""

import ast

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardguard.plan import MIB, Gpu, Plan
from shardguard.sizing import advice
from tests.helpers.clusters import CHECKOUT

HEADROOM = 512 * MIB


def gpu(held, total=4, mib=16384, procs=1):
    return Gpu("", "", mib * MIB, total, held, held, procs)


@pytest.mark.parametrize(
    ("peak_mib", "held", "verdict", "shards"),
    [
        (2970, gpu(3), "spare", 1),
        (3100, gpu(3), "spare", 2),  # it is within one shard's cap, but without the margin
        (2000, gpu(1), "fits", 1),
        (3400, gpu(1), "close", None),
        (6000, gpu(1), "over", 2),
        (11000, gpu(1), "over", 4),
        (4200, gpu(1), "over", None),  # at its cap, with a large context
        (12288, gpu(1), "over", None),  # JAX, uncapped
        (12288, gpu(100, total=100), "fits", None),  # JAX, on a whole GPU
        (5760, gpu(50, total=100), "fits", None),  # 75% of its cap
        (2000, gpu(4), "spare", 1),
        (2970, gpu(3, procs=2), "spare", 2),  # each process has its own headroom
        (0, gpu(3), "unknown", None),
        (2000, gpu(3, mib=0), "unknown", None),
    ],
)
def test_a_peak_gets_its_verdict_and_request(peak_mib, held, verdict, shards):
    said = advice.advise(peak_mib * MIB, held, HEADROOM)
    assert (said.verdict, said.shards) == (verdict, shards)


def test_there_is_no_advice_for_a_job_that_sizes_itself():
    said = advice.advise(MIB, gpu(3), HEADROOM, sized_itself=True)
    assert (said.verdict, said.shards) == ("fits", None)


@given(st.data(), st.integers(1, 200), st.integers(1024, 200_000), st.integers(1, 8))
def test_the_advised_request_is_the_smallest_whose_real_caps_leave_the_margin(data, total, mib, procs):
    held = gpu(data.draw(st.integers(1, total)), total, mib, procs)
    peak = data.draw(st.integers(1, held.memory))
    said = advice.advise(peak, held, HEADROOM)

    def holds(shards):
        cap = Plan.of_shards(held.memory, total, shards, HEADROOM, procs).smallest_cap().size
        return (held.memory if shards == total else cap * procs) * 5 >= peak * 6

    if said.shards:
        assert holds(said.shards)
        assert said.shards == 1 or not holds(said.shards - 1)
        assert (said.verdict == "over") == (said.shards > held.job)


def test_it_is_python_3_6_and_imports_only_the_plan():
    tree = ast.parse((CHECKOUT / "shardguard/sizing/advice.py").read_text(), feature_version=(3, 6))
    imports = [node for node in ast.walk(tree) if isinstance(node, (ast.Import, ast.ImportFrom))]
    assert [(node.level, node.module) for node in imports] == [(2, "plan")]
