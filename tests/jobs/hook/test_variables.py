"""shardguard's variables do not change what a script means by its own."""

import ast

import pytest

from shardguard.record import undo
from tests.jobs.hook.conftest import PACKAGE

OLD, NEW = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
FRACTION = "per_process_memory_fraction"


def set_default(job, env, name, *values):
    """What the last call returned, and the environment after it."""
    calls = f"[os.environ.setdefault({name!r}, value) for value in {values!r}]"
    return ast.literal_eval(job.run(f"import os; print(({calls}[-1], dict(os.environ)))", env))


@pytest.mark.parametrize(
    ("name", "default", "result"),
    [
        ("PYTORCH_ALLOC_CONF", "expandable_segments:True", f"expandable_segments:True,{FRACTION}:0.21875"),
        ("PYTORCH_ALLOC_CONF", f"{FRACTION}:0.1", f"{FRACTION}:0.1"),
        ("PYTORCH_ALLOC_CONF", f"{FRACTION}:0.9", f"{FRACTION}:0.21875"),
        (OLD, ".1", ".1"),
        (OLD, ".9", "0.21875"),
        ("XLA_PYTHON_CLIENT_PREALLOCATE", "true", "true"),
        ("XLA_PYTHON_CLIENT_PREALLOCATE", "false", "false"),
        ("TF_FORCE_GPU_ALLOW_GROWTH", "false", "false"),
        ("CUPY_GPU_MEMORY_LIMIT", "10%", "10%"),
        ("CUPY_GPU_MEMORY_LIMIT", "0", str(3584 << 20)),
        ("JULIA_CUDA_HARD_MEMORY_LIMIT", "1GiB", "1GiB"),
        ("FLAGS_gpu_memory_limit_mb", "9000", "3584"),
        ("PYTHONPATH", "/x", f"{PACKAGE}/hook/site:/x"),
        ("UNRELATED", "x", "x"),
    ],
)
def test_the_first_setdefault_takes_effect_within_the_cap_and_outlives_an_undo(job, name, default, result):
    returned, env = set_default(job, job.env("env,python,driver"), name, default, "a second default")
    assert returned == env[name] == result
    undo(env)
    env = {key: value for key, value in env.items() if key not in ("PWD", "LC_CTYPE", "SHLVL", "_")}
    assert env == {name: default}


@pytest.mark.parametrize(("users", "result"), [(".9", "0.21875"), (".2", ".2")])
def test_setdefault_leaves_a_variable_that_the_user_had_set(job, users, result):
    assert set_default(job, job.env(**{OLD: users}), OLD, ".1")[0] == result


def test_setdefault_still_refuses_what_is_not_text(job):
    program = "import os\ntry:\n    os.environ.setdefault('NEW', 1)\nexcept TypeError:\n    print('refused')"
    program += f"\nprint(os.environb.setdefault(b'{OLD}', b'1'))"
    assert job.run(program) == "refused\nb'0.21875'"


@pytest.mark.parametrize(
    ("at_launch", "exports", "seen"),
    [
        ({}, f"{NEW}=.9", {NEW: "0.21875"}),
        ({}, f"{NEW}=.1", {NEW: ".1"}),
        ({NEW: ".9"}, f"{OLD}=.1", {OLD: ".1"}),
        ({OLD: ".1"}, f"{NEW}=.9", {OLD: ".1"}),
        ({}, f"{OLD}=.5 {NEW}=.5", {NEW: "0.21875"}),
        ({}, f"{OLD}=much", {OLD: "0.21875"}),
    ],
)
def test_jax_reads_one_fraction_variable_the_lowest(job, at_launch, exports, seen):
    program = "from jaxlib import xla_client; print(xla_client.generate_pjrt_gpu_plugin_options())"
    env = job.env(PYTHONPATH=str(job.folder), **at_launch)
    assert ast.literal_eval(job.run(program, env, exports)) == seen
