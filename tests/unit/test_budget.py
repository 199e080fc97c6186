from fractions import Fraction

import pytest

from shardguard import policy
from shardguard.plan import Plan, decimal
from tests.unit.helpers import GIB, decide


@pytest.mark.parametrize(
    ("step", "fraction", "mib"),
    [
        ({}, "0.21875", "3584"),
        ({"tasks": 8}, "0.015625", "256"),
        ({"flag": "procs=2", "tasks": 8}, "0.09375", "1536"),
        ({"total": 24576, "memory": 24 * GIB}, "0.000020345", "1"),
        ({"total": 24576, "memory": 0, "flag": "procs=65535"}, "0.000000000620891", None),
        ({"total": 3, "memory": 0}, "0.333333", None),
    ],
)
def test_the_cap_is_the_part_less_the_headroom_but_at_least_half_of_it(step, fraction, mib):
    env = decide(**step).env
    assert (env["SHARDGUARD_FRACTION"], env.get("SHARDGUARD_LIMIT_MB")) == (fraction, mib)


@pytest.mark.parametrize("ratio", [(1, 3), (2, 3), (1, 1), (999999999, 10**9), (1, 2**50), (100, 7)])
def test_fractions_are_rounded_down_and_never_to_nothing(ratio):
    assert Fraction(*ratio) * Fraction(999, 1000) < Fraction(decimal(*ratio)) <= Fraction(*ratio)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        ({"shards": 4, "tasks": 2}, "whole_gpu"),
        ({"env": {"SLURM_SHARD_MEM_PER_GPU": "0000:01:00.0=3002M"}}, "slurm_enforces"),
        ({"settings": "exempt_users=1000"}, "exempt_user"),
        ({"settings": "exempt_users=Ada"}, ""),
        ({"settings": "exempt_qos=Normal"}, "exempt_qos"),
        ({"settings": "exempt_accounts=phys,physics"}, "exempt_account"),
        ({"settings": "exempt_accounts=, exempt_qos=", "account": "", "qos": ""}, ""),
        ({"settings": "partitions=gpu2"}, "other_partition"),
        ({"settings": "partitions=gpu exempt_partitions=gpu"}, "other_partition"),
        ({"settings": "exempt_partitions=gpu2"}, ""),
        ({"settings": "partitions=gpu2 mode=report", "flag": "on,quiet"}, ""),
        ({"settings": "exempt_users=1000", "flag": "on"}, "exempt_user"),
        ({"settings": "mode=report", "flag": "off"}, "opted_out"),
        ({"settings": "allow_off=no", "flag": "off"}, ""),
    ],
)
def test_each_reason_for_no_cap(step, reason):
    outcome = decide(**step)
    assert outcome.decision.reason == reason
    assert ("SHARDGUARD_FRACTION" in outcome.env) == (reason == "")


def test_an_inner_step_hears_only_of_a_changed_cap():
    outer = decide(shards=1).env
    assert decide(outer, shards=2, tasks=2).lines == []
    assert len(decide(outer, shards=2).lines) == 1
    assert len(decide({**outer, policy.DECIDED: outer[policy.DECIDED].replace("job=7", "job=6")}).lines) == 1


def test_a_plan_skips_keys_and_fields_of_later_releases():
    plan = Plan.decode("new=1 step=batch headroom=5 procs=given gpu=0,GPU-a,100,4,2,1,1,more")
    assert plan.encode() == "step=batch headroom=5 procs=given gpu=0,GPU-a,100,4,2,1,1"


@pytest.mark.parametrize("text", ["", "gpu=", "gpu=0,,1,0,0,0,0", "gpu=0,,1,4,1,5,1", "gpu=0,,-1,4,1,1,1"])
def test_an_impossible_plan_is_refused(text):
    with pytest.raises(ValueError):
        Plan.decode(text)
