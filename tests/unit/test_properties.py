"""What must hold for every input. Seeded, so that a failure repeats."""

import ctypes
import subprocess
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardguard import option, policy
from shardguard.errors import SettingError
from shardguard.plan import Plan
from shardguard.settings import LAYERS, Settings
from tests.helpers.clusters import CHECKOUT
from tests.unit.helpers import decide

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)

NAMES = [
    *("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "CUPY_GPU_MEMORY_LIMIT"),
    *("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_PREALLOCATE"),
    *("JULIA_CUDA_HARD_MEMORY_LIMIT", "FLAGS_gpu_memory_limit_mb", "TF_FORCE_GPU_ALLOW_GROWTH"),
    *("PYTHONPATH", "LD_PRELOAD", "SHARDGUARD_FRACTION", "SHARDGUARD_LIMIT_MB", "APPTAINER_MOUNT"),
]
PIECES = [
    *"per_process_memory_fraction: 0.1 0.21875 .9 25% 1G , : [ ] = %20 %25 a true".split(),
    " ",
    "\n",
    "\udcff",
]


def joined(pieces):
    return st.lists(st.sampled_from(pieces), max_size=5).map("".join)


environments = st.dictionaries(st.sampled_from(NAMES), joined(PIECES))
steps = st.fixed_dictionaries(
    {
        "settings": st.sampled_from(
            ["", "layers=env", "layers=env,python,driver expandable_segments=yes", "layers=env,python"]
        ),
        "shards": st.integers(1, 4),
        "memory": st.sampled_from([0, 16 << 30]),
        "tasks": st.integers(1, 3),
    }
)


@seeded
@given(
    st.integers(2, 10**5),
    st.data(),
    st.integers(1 << 28, 1 << 38) | st.just(0),
    st.integers(1, 512),
    st.integers(0, 4096),
)
def test_all_the_caps_together_never_exceed_the_share(total, data, memory, tasks, headroom):
    shards = data.draw(st.integers(1, total - 1))
    env = decide(settings=f"headroom={headroom}", shards=shards, total=total, memory=memory, tasks=tasks).env
    share, fraction = Fraction(shards, total), Fraction(env["SHARDGUARD_FRACTION"])
    assert share * Fraction(2, 5) < fraction * tasks <= share
    if memory:
        assert 0 < int(env["CUPY_GPU_MEMORY_LIMIT"]) * tasks <= share * memory
    assert Plan.decode(env["SHARDGUARD_PLAN"]).smallest_cap().text == env["SHARDGUARD_FRACTION"]


@seeded
@given(environments, steps, steps)
def test_a_step_gets_the_same_whatever_step_it_is_inside(env, outer, inner):
    once = decide(env, **inner).env
    assert decide(once, **inner).env == once
    assert decide(decide(env, **outer).env, **inner).env == once


@seeded
@given(environments, steps)
def test_opting_out_restores_the_users_environment(env, step):
    restored = decide(decide(env, **step).env, flag="off").env
    del restored[policy.DECIDED]
    assert restored == env


@pytest.fixture(scope="module")
def in_c(tmp_path_factory):
    library, spank = tmp_path_factory.mktemp("c") / "readers.so", CHECKOUT / "spank"
    sources = [spank / "option.c", spank / "config.c"]
    subprocess.run(["cc", "-shared", "-fPIC", "-D_GNU_SOURCE", "-o", library, *sources], check=True)
    loaded = ctypes.CDLL(str(library))
    loaded.option_is_valid.restype = ctypes.c_bool
    return loaded


@seeded
@given(
    joined(
        ["off", "on", "procs", "procs=", "=", "0", "1", "6553", "5", "6", "-", "+", " ", "\n", "٣", "_", ","]
    )
    | joined(["0", "8", "99999", ".", "G", "m", "K", "T", "i", "b", "B", " ", "\u212a"])
    | st.lists(
        st.sampled_from(["off", "on", "quiet", "quiet=", "procs=2", "", "grow", "grow=8G"])
        | st.lists(st.sampled_from([*LAYERS, "", "Env", "env+" * 30]), max_size=4)
        .map("+".join)
        .map("layers=".__add__),
        max_size=3,
    ).map(",".join)
)
def test_c_and_python_take_the_same_options(in_c, text):
    for value in (text, "procs=" + text, "grow=" + text, "grow=8" + text):
        assert in_c.option_is_valid(value.encode()) == (option.parse(value) is not None)


class Config(ctypes.Structure):
    _fields_ = (
        ("timeout_ms", ctypes.c_int),
        ("fail_on_error", ctypes.c_bool),
        ("state_dir", ctypes.c_char * 1025),
        ("count", ctypes.c_int),
        ("words", ctypes.c_void_p),
    )


@seeded
@given(
    st.tuples(st.just("timeout="), joined(["0", "1", "36", "."]))
    | st.tuples(st.just("on_error="), st.sampled_from(["run", "fail", "FAIL", "failed"]))
    | st.tuples(st.just("state_dir="), joined(["/", "run", "é"])),
    st.sampled_from(["", "\r"]),
)
def test_c_reads_every_valid_setting_as_python_does(in_c, parts, ending):
    word, config = "".join(parts) + ending, Config()
    in_c.config_read(ctypes.byref(config), 1, (ctypes.c_char_p * 1)(word.encode()))
    try:
        read = Settings([word])
    except SettingError:
        read = Settings()
    assert abs(config.timeout_ms - 1000 * read.timeout) <= 1
    assert config.fail_on_error == (read.on_error == "fail")
    assert config.state_dir.decode().rstrip("/") == read.state_dir
