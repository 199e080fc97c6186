"""Whatever happens to the policy, the user gets one line, `on_error` is followed, and the node stays up."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from shardguard.installation import Installation
from shardguard.state.launches import PATHS
from tests.cluster.shorthand import ONE, SHOW, SRUN, caps, ours, said
from tests.helpers.clusters import make_install, wait_for

HANG = "import time\nwhile True: time.sleep(1)"


@pytest.fixture
def damaged(cluster, installation, public_path):
    """A copy of the installation, in use on the cluster. Replace its files: they are hard links."""
    shutil.copytree(installation.prefix, public_path / "copy", copy_function=os.link)
    cluster.installation = Installation(public_path / "copy")
    yield cluster.installation
    cluster.installation = installation


def replace(path, data):
    path.unlink()
    path.write_bytes(data)


def wide(text):
    """As C stores a wchar_t string."""
    return text.encode("utf-32-le")


def inject(installed, code):
    """Makes the policy run `code` where it would import difflib, which it does for a misspelt setting."""
    replace(installed.policy, installed.policy.read_bytes().replace(b"difflib", b"planted"))
    (installed.packages / "planted.py").write_text(code)


def configure(cluster, settings, can_be_warm=True):
    """Sets off what was injected, in the agent's policy process unless the cluster does without."""
    cluster.configure(f"{settings} misspelt=1")
    if can_be_warm:
        cluster.wait_for_agents()


FAULTS = {
    "raises": (lambda at: inject(at, "raise KeyError('a\\nb %n')"), "the policy raised KeyError"),
    "exits": (lambda at: inject(at, "raise SystemExit(3)"), "the policy raised SystemExit: 3"),
    "crashes": (lambda at: inject(at, "import ctypes; ctypes.string_at(0)"), "the policy crashed"),
    "recurses": (lambda at: inject(at, "def f(): f()\nf()"), "the policy raised RecursionError"),
    "is killed": (lambda at: inject(at, "import os; os.kill(os.getpid(), 9)"), "the policy was killed"),
    "hangs": (lambda at: inject(at, HANG), "did not finish within timeout=2 s"),
    "hangs deaf": (
        lambda at: inject(at, "import signal, time; signal.alarm(0); time.sleep(4); raise SystemExit"),
        "did not finish within timeout=2 s",
    ),
    "has no libpython": (
        lambda at: replace(at.policy, at.policy.read_bytes().replace(b"libpython3", b"libabsent3")),
        "cannot load the Python interpreter: libabsent3",
    ),
    "has no standard library": (
        lambda at: replace(at.policy, at.policy.read_bytes().replace(wide("/python3."), wide("/absent3."))),
        ("cannot start the Python interpreter", "ModuleNotFoundError"),
    ),
    "has no policy.so": (lambda at: at.policy.unlink(), "policy.so: cannot open"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("on_error", ["run", "fail"])
def test_a_policy_that(cluster, damaged, fault, on_error):
    damage, message = FAULTS[fault]
    damage(damaged)
    if fault == "has no standard library":  # newer Pythons have all that a launch needs built in
        inject(damaged, "import json")
    configure(cluster, f"gpu_memory=16G timeout=2 on_error={on_error}", not fault.startswith("has no"))
    before = cluster.launches()
    result = cluster.run("sh", "-c", f"{SRUN} -n3 --gres=shard:1 {SHOW}")
    [line] = said(result.stderr)
    assert any(part in line for part in ([message] if isinstance(message, str) else message))
    assert said("shardguard: " + cluster.logged()[-1]) == [line]
    assert "Traceback" not in result.stderr
    assert (result.returncode, caps(result.stdout)) == ((0, ["none"] * 3) if on_error == "run" else (1, []))
    counted = cluster.launches() - before
    outcome = "uncapped_after_fault" if on_error == "run" else "failed_after_fault"
    assert {name: counted[name] for name in counted if name not in PATHS} == {outcome: 1}
    wait_for(lambda: not cluster.named("shardguard"))


@pytest.mark.parametrize("on_error", ["run", "fail"])
def test_a_fault_in_a_batch_job_does_not_drain_the_node(cluster, damaged, on_error):
    inject(damaged, "import ctypes; ctypes.string_at(0)")
    configure(cluster, f"on_error={on_error}")
    output = cluster.sbatch(SHOW, "--gres=shard:1")
    assert len(said(output)) == 1
    assert caps(output) == (["none"] if on_error == "run" else [])


def test_without_cffi_and_the_bindings_a_step_has_its_cap_and_the_log_says_why_it_has_no_record(
    cluster, damaged
):
    next(damaged.packages.glob("_cffi_backend*")).unlink()
    damaged.bindings.unlink()
    cluster.configure("gpu_memory=16G")
    assert cluster.srun("--gres=shard:1").env["SHARDGUARD_FRACTION"] == ONE
    assert "has no record: No module named" in cluster.logged()[-2]


def test_after_a_fault_the_environment_is_untouched(cluster):
    cluster.configure("no_such_setting=1 layers=env")
    own = {"PYTORCH_CUDA_ALLOC_CONF": "backend:native", "PYTHONPATH": "/own"}
    assert ours(cluster.srun("--gres=shard:1", env=own).env) == own


def test_a_step_without_shards_loses_its_inherited_cap_whatever_the_settings(cluster):
    capped = ours(cluster.srun("--gres=shard:1").env)
    cluster.configure("no_such_setting=1 on_error=fail")
    result = cluster.srun("--gres=gpu:1", env=capped)
    assert (ours(result.env), result.stderr) == ({}, "")


def test_scancel_ends_a_task_that_waits_for_the_policy(cluster, damaged):
    inject(damaged, HANG)
    configure(cluster, "timeout=3000")
    step = cluster.popen("srun", "--gres=shard:1", "true")
    wait_for(lambda: cluster.named("shardguard-wait"))
    cluster.run("scancel", "--name=true")
    step.communicate(timeout=60)
    cluster.wait_until_empty()
    assert step.returncode != 0
    wait_for(lambda: not cluster.named("shardguard"))


@pytest.mark.parametrize("name", ["HUP", "INT", "QUIT", "TERM"])
def test_a_signal_that_would_end_the_program_ends_the_waiting_task(cluster, damaged, name):
    inject(damaged, HANG)
    configure(cluster, "timeout=20")
    step = cluster.popen("srun", "--gres=shard:1", "echo", "ran")
    wait_for(lambda: cluster.named("shardguard-wait"))
    cluster.run("scancel", f"--signal={name}", "--name=echo")
    stdout, _ = step.communicate(timeout=60)
    assert (stdout, step.returncode) == ("", 128 + signal.Signals[f"SIG{name}"])


def test_the_policy_runs_as_the_jobs_user_who_cannot_read_its_memory(cluster, damaged):
    """It starts as root, so this looks once it has come to the settings."""
    reached = cluster.work / "reached"
    inject(damaged, f"open('{reached}', 'w')\n{HANG}")
    configure(cluster, "timeout=3000")
    step = cluster.popen("srun", "--gres=shard:1", "id", "-u")
    wait_for(lambda: cluster.named("shardguard-wait") and reached.exists())
    policy = cluster.the_one_named("shardguard")
    uids = next(
        line for line in Path(f"/proc/{policy}/status").read_text().splitlines() if line[:4] == "Uid:"
    )
    assert "Permission denied" in cluster.run("cat", f"/proc/{policy}/environ", env={"LC_ALL": "C"}).stderr
    while step.poll() is None:  # a task replaces a warm policy that was killed, once
        for pid in cluster.named("shardguard"):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    stdout, stderr = step.communicate(timeout=60)
    assert uids.split()[1:] == [stdout.strip()] * 4
    assert "the policy was killed" in stderr


def test_a_job_has_no_say_in_what_the_policy_loads(cluster):
    planted = cluster.work / "planted"
    planted.mkdir()
    for name in (
        "sitecustomize",
        "usercustomize",
        "_cffi_backend",
        "_shardguard_slurm",
        "difflib",
        "encodings",
    ):
        (planted / f"{name}.py").write_text(f"open('{cluster.work}/ran', 'w')")
    names = ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "LD_LIBRARY_PATH", "HOME", "TMPDIR")
    exports = ",".join(f"{name}={planted}" for name in names)
    env = cluster.srun("--gres=shard:1", f"--export=ALL,{exports},SLURMD_NODENAME=../x", cwd=planted).env
    assert env["SHARDGUARD_FRACTION"] == ONE
    assert not (cluster.work / "ran").exists()


@pytest.mark.parametrize("limit", ["-Sn 40", "-Sv 400000", "-Sd 300000", "-Ss 256", "-Sf 0"])
def test_tight_limits_of_a_job_do_not_stop_the_policy(cluster, limit):
    result = cluster.run("bash", "-c", f"ulimit {limit}; {SRUN} -n6 --gres=shard:3 {SHOW}")
    assert caps(result.stdout) == ["0.09375"] * 6, result.stderr


def test_jobs_start_with_the_right_cap_while_the_installation_is_replaced(cluster, public_path):
    original, prefix = cluster.installation, f"PREFIX={public_path}"
    assert make_install(prefix).returncode == 0
    cluster.installation = Installation(public_path)
    cluster.configure("gpu_memory=16G layers=env,python,driver quiet=yes")
    cluster.installation = original
    loop = f"while [ ! -e replaced ]; do {SRUN} --gres=shard:1 {SHOW}; done"
    launches = cluster.popen("sh", "-c", loop)
    for _ in range(3):
        assert make_install(prefix).returncode == 0
    (cluster.work / "replaced").touch()
    stdout, stderr = launches.communicate(timeout=60)
    assert (set(caps(stdout)), stderr) == ({ONE}, "")


def test_a_plugin_for_another_release_is_skipped_with_a_line_that_says_so(cluster, damaged):
    symbols = subprocess.run(["objdump", "-T", "-p", damaged.plugin], capture_output=True, text=True).stdout
    address = int(
        next(line for line in symbols.splitlines() if line.endswith(" plugin_version")).split()[0], 16
    )
    data = bytearray(damaged.plugin.read_bytes())
    assert tuple(data[address + 2 : address : -1]) == cluster.release  # constants lie at their own address
    data[address + 2] -= 1
    replace(damaged.plugin, data)
    cluster.configure("")
    result = cluster.run("sh", "-c", f"{SRUN} --gres=shard:1 {SHOW}")
    assert caps(result.stdout) == ["none"]
    assert caps(cluster.sbatch(SHOW, "--gres=shard:1")) == ["none"]
    assert "incompatible slurm plugin" in (result.stderr + cluster.log()).lower()
