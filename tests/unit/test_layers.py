"""The `env` layer, beside the values that users have set."""

import re

import pytest

from shardguard.frameworks import alloc_conf
from tests.helpers import cases
from tests.unit.helpers import decide

A, C, H = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"
OLD, NEW = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
CUPY, JULIA, PADDLE = "CUPY_GPU_MEMORY_LIMIT", "JULIA_CUDA_HARD_MEMORY_LIMIT", "FLAGS_gpu_memory_limit_mb"
CAP = "per_process_memory_fraction:0.21875"


@pytest.mark.parametrize("variable", [A, C, H])
@pytest.mark.parametrize("case", cases.load("alloc_conf")["cases"], ids=lambda case: case["value"][:50])
def test_recorded_allocator_values(case, variable):
    outcome = decide({variable: case["value"]}, "layers=env quiet=yes")
    written, verdict = outcome.env[A], case["torch_2_10"]
    assert not {C, H} & outcome.env.keys()
    if verdict.startswith("ABORT") or case["value"].startswith(","):
        assert [variable in line for line in outcome.lines] == [True]
        assert written == CAP
        return
    assert ["cudaMallocAsync" in line for line in outcome.lines] == [True] * (
        "cudaMallocAsync" in case["value"]
    )
    others, _, fraction = written.rpartition("per_process_memory_fraction:")
    without_fraction = re.sub(r"per_process_memory_fraction:[^,]*", "", case["value"].replace(" ", ""))
    assert others.strip(",") == without_fraction.strip(",")
    own = re.match(r"fraction=(\S+)", verdict)
    assert float(fraction) == min(float(own[1]) if own else 1, 0.21875)


@pytest.mark.parametrize(
    ("own", "written"),
    [
        ({A: "a:1,b:1", H: "b:2,c:2", C: "c:3"}, f"a:1,b:2,c:3,{CAP}"),
        ({A: "a:1", C: ""}, f"a:1,{CAP}"),
        ({C: "per_process_memory_fraction:0.1,a:1"}, "a:1,per_process_memory_fraction:0.1"),
        ({A: "per_process _memory_fraction : 0x0.1p0"}, "per_process_memory_fraction:0x0.1p0"),
        ({A: "a:1,per_process_memory_fraction:nan"}, f"a:1,{CAP}"),
        ({A: "per_process_memory_fraction:0,25"}, CAP),
        ({A: "a:1,b:[1:2"}, f"a:1,{CAP}"),
    ],
)
def test_allocator_settings_are_merged(own, written):
    assert decide(own, "layers=env").env[A] == written


def test_with_the_hook_the_variables_that_old_pytorch_reads_are_left():
    own = {C: "backend:cudaMallocAsync", H: ""}
    outcome = decide(own, "quiet=yes")
    assert ({name: outcome.env[name] for name in own}, outcome.env[A], outcome.lines) == (own, CAP, [])


def test_the_parser_keeps_lists_whole():
    assert alloc_conf.parse("a:[1:2, >:4],b:c,") == ({"a": "[1:2,>:4]", "b": "c"}, [])


@pytest.mark.parametrize(
    ("name", "lower", "higher", "ours"),
    [
        (OLD, [".1", "1e-1"], ["0.75", "1.5", "0", ""], "0.21875"),
        (NEW, ["0.2"], ["0.9", ""], "0.21875"),
        (CUPY, ["1073741824", "12.5%"], ["0", "3758096385", "22%", "0%"], "3758096384"),
        (JULIA, ["3.5GiB", "3700MB", "3G", "1024", "10%"], ["0", "4GB", "3.6GiB", "50%"], "3758096384"),
        (PADDLE, ["3584", "1"], ["0", "3585"], "3584"),
    ],
)
def test_a_lower_limit_is_kept_in_the_users_own_unit(name, lower, higher, ours):
    for value in lower + higher:
        outcome = decide({name: value}, "quiet=yes")
        assert (outcome.env[name], outcome.lines) == (value if value in lower else ours, [])


@pytest.mark.parametrize(
    ("name", "value"),
    [(OLD, "half"), (OLD, "nan"), (CUPY, "4G"), (CUPY, "150%"), (JULIA, "-1"), (PADDLE, "1.5")],
)
def test_a_bad_limit_gets_a_warning_and_the_cap(name, value):
    outcome = decide({name: value}, "quiet=yes")
    assert outcome.env[name] == decide().env[name]
    assert [f"{name}='{value}'" in line for line in outcome.lines] == [True]


@pytest.mark.parametrize(
    ("own", "left"),
    [
        ({NEW: "0.9"}, {NEW: "0.21875"}),
        ({OLD: "0.1", NEW: "0.9"}, {OLD: "0.1"}),
        ({OLD: ".9", NEW: ".1"}, {NEW: ".1"}),
    ],
)
def test_jax_never_has_both_fractions(own, left):
    assert {name: value for name, value in decide(own).env.items() if name in (OLD, NEW)} == left


def test_an_inner_step_mends_the_fraction_that_a_script_added_for_jax():
    env = decide({**decide().env, NEW: "0.1"}).env
    assert (env.get(OLD), env[NEW]) == (None, "0.1")


def test_the_users_own_switches_are_kept():
    own = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "TF_FORCE_GPU_ALLOW_GROWTH": "false"}
    assert own.items() <= decide(own).env.items()


@pytest.mark.parametrize(
    ("before", "script", "after"),
    [
        (None, "{}:/x", "/x"),
        (None, "/x:{}", "/x"),
        ("", "{}", ""),
        ("/own", "/a:{}:/b", "/a:/own:/b"),
        ("/own", "/other", "/other"),
        (":/own", "{}", ":/own"),
    ],
)
def test_a_search_path_comes_back_with_the_scripts_own_entries(before, script, after):
    env = decide({} if before is None else {"PYTHONPATH": before}).env
    env["PYTHONPATH"] = script.format(env["PYTHONPATH"])
    assert decide(env, flag="off").env["PYTHONPATH"] == after


@pytest.mark.parametrize(("script", "after"), [("/module:{}", "/module"), ("/module:{}:/x", "/module:/x")])
def test_a_loaded_module_gains_no_empty_entry(script, after):
    env = decide({"LOADEDMODULES": "python/3.12"}).env
    env["PYTHONPATH"] = script.format(env["PYTHONPATH"])
    assert decide(env, flag="off").env["PYTHONPATH"] == after
