"""The same plugstack line and job give the same environment, notice, log line and exit code."""

import re

import pytest

from tests.helpers.clusters import PYTHON
from tests.site.compat import released
from tests.site.compat.comparing import Words, said, with_released_default
from tests.site.compat.tasks import Task, variables

ONE = "--gres=shard:a100:1"
DRIVER = "layers=env,python,driver"
USERS_OWN = (
    "PYTHONPATH=/x LD_PRELOAD=libm.so.6 PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:64 "
    "XLA_CLIENT_MEM_FRACTION=0.1 CUPY_GPU_MEMORY_LIMIT=90% TF_FORCE_GPU_ALLOW_GROWTH=false"
)
# The environment as it is handed on, with the entries that the library hides from a program.
SHOW = """sh -c '[ "${SLURM_PROCID:-0}" != 0 ] || cat /proc/self/environ >"$SEEN"'"""

# The plugstack line's settings, a command, and a part of the release's log, to show what the case reaches.
STEPS = [
    ("", f"srun {ONE}", "cap=3584M"),
    ("", "srun --gres=shard:a100:2 -n2", "procs=2"),
    ("", "srun --gres=shard:a100:4", "reason=whole_gpu"),
    ("", "srun --gres=gpu:1", None),
    ("", "srun", None),
    ("", f"srun {ONE} --shardguard=off", "reason=opted_out"),
    ("", f"srun {ONE} --shardguard=procs=3", "procs=3"),
    ("", f"srun {ONE} --shardguard=sideways", None),
    ("", f"SHARDGUARD=off srun {ONE}", "reason=opted_out"),
    ("", f"SHARDGUARD=off srun {ONE} --shardguard=on", "cap=3584M"),
    ("", f"SHARDGUARD=sideways srun {ONE}", "cap=3584M"),
    ("", f"SLURM_SHARD_MEM_PER_GPU=4096 srun {ONE}", "cap=3584M"),  # left over from another job
    ("", f"PYTORCH_ALLOC_CONF=a=b XLA_PYTHON_CLIENT_ALLOCATOR=platform srun {ONE}", "cap=3584M"),
    ("", f"{USERS_OWN} srun {ONE}", "cap=3584M"),
    ("layers=env", f"{USERS_OWN} srun {ONE}", "layers=env"),
    ("layers=python", f"srun {ONE}", "layers=python"),
    ("layers=driver", f"srun {ONE}", "layers=driver"),
    (DRIVER, f"{USERS_OWN} srun {ONE}", DRIVER),
    (DRIVER, "srun --gres=shard:a100:3,shard:t4:1", "gpus=0,1"),
    ("mode=report", f"srun {ONE}", "reason=report_mode would_cap=3584M"),
    ("partitions=other", f"srun {ONE}", "reason=other_partition"),
    ("partitions=other", f"srun {ONE} -p other", "cap=3584M"),
    ("exempt_users=USER", f"srun {ONE}", "reason=exempt_user"),
    ("exempt_accounts=lab exempt_qos=admin", f"srun {ONE} -A lab", "reason=exempt_account"),
    ("allow_off=no", f"srun {ONE} --shardguard=off", "off=ignored"),
    ("headroom=1G quiet=yes timeout=30", f"srun {ONE}", "cap=3072M"),
    ("gpu_memory=a100:12G,6G shards_per_gpu=8", f"srun {ONE}", "shards=1/8"),
    ("expandable_segments=yes", f"srun {ONE}", "cap=3584M"),
    ("mod=report", f"srun {ONE}", "error: unknown setting"),
    ("headroom=lots on_error=fail", f"srun {ONE}", "error: bad setting"),
]
# sbatch's flags, and its script up to the command that shows the environment.
SCRIPTS = [
    ("", ONE, "", "step=batch"),
    ("", "--gres=shard:a100:2", f"srun {ONE}", "shards=1/4"),
    ("", f"{ONE} --shardguard=procs=2", "srun", "procs=2"),
    ("", f"{ONE} --shardguard=off", "srun --shardguard=on", "cap=3584M"),
    (DRIVER, ONE, "export PYTHONPATH=$PYTHONPATH:/y; srun --shardguard=off", "reason=opted_out"),
]


def observe(cluster, settings, launch):
    """`launch` runs a job that ends in SHOW, and gives its exit code and its output."""
    cluster.configure(settings.replace("USER", cluster.user))
    seen, before = cluster.work / "seen", len(cluster.logged())
    seen.unlink(missing_ok=True)
    status, output = launch({"SEEN": str(seen)})
    cluster.wait_until_empty()
    log = "".join(f"shardguard: {line}\n" for line in cluster.logged()[before:])
    return {
        "status": status,
        "env": variables(cluster, seen.read_text() if seen.exists() else ""),
        "told": [line for line in said(cluster, output) if not line.startswith("--shardguard takes")],
        "log": list(map(Words, said(cluster, log))),
    }


@pytest.mark.parametrize(("settings", "command", "logged"), STEPS)
def test_a_step_is_treated_as_released(clusters, settings, command, logged):
    def step(cluster):
        def launch(env):
            result = cluster.run("sh", "-c", f"{command} {SHOW}", env=env)
            return result.returncode, result.stderr

        return observe(cluster, with_released_default(settings), launch)

    old = clusters.agree(step)
    assert logged in "".join(old["log"]) if logged else old["log"] == []
    assert bool(old["env"]) == (old["status"] == 0)


@pytest.mark.parametrize(("settings", "flags", "script", "logged"), SCRIPTS)
def test_a_batch_job_is_treated_as_released(clusters, settings, flags, script, logged):
    def job(cluster):
        return observe(
            cluster,
            with_released_default(settings),
            lambda env: (0, cluster.sbatch(f"{script} {SHOW}", *flags.split(), env=env)),
        )

    old = clusters.agree(job)
    assert old["env"] and logged in old["log"][-1]


def test_the_default_line_is_the_released_four_layers_with_fractions_of_the_real_card(clusters):
    def step(cluster):
        def launch(env):
            result = cluster.run("sh", "-c", f"srun {ONE} {SHOW}", env=env)
            return result.returncode, result.stderr

        if cluster is clusters.present:
            return observe(cluster, "", launch)
        return of_the_real_card(observe(cluster, f"{DRIVER},view", launch))

    def of_the_real_card(old):
        if isinstance(old, dict):
            return {key: of_the_real_card(value) for key, value in old.items()}
        if isinstance(old, list):
            return list(map(of_the_real_card, old))
        if isinstance(old, str):
            return type(old)(old.replace("0.875", "0.21875").replace("87.5%", "21.875%"))
        return old

    assert clusters.agree(step)["env"]["SHARDGUARD_FRACTION"] == "0.21875"


def test_every_released_setting_is_in_a_case():
    keys = re.findall(r"^\| `(\w+)` \|", (released.source() / "docs/settings.md").read_text(), re.MULTILINE)
    settings = set(keys[: keys.index("state_dir")])  # the sandbox gives state_dir itself
    assert settings and settings <= set(re.findall(r"(\w+)=", " ".join(case[0] for case in STEPS)))


def test_the_driver_layer_refuses_the_same_allocation(clusters, folder):
    def allocate(cluster):
        cluster.configure(DRIVER)
        task = Task(cluster, [ONE], folder / "programs/hold.py")
        results = [task.ask(3584), task.ask(2)]
        told = task.end().replace("counting 512 MiB for each CUDA context", "CUDA contexts included")
        return {"results": results, "told": said(cluster, told)}

    assert clusters.agree(allocate)["results"] == ["0", "2"]


def test_importing_the_package_without_the_plugin_caps_as_released(clusters):
    program = "import os, shardguard; assert shardguard.fraction() == 0.25; os.execlp('env', 'env', '-0')"

    def standalone(cluster):
        cluster.configure(None)
        env = {"PYTHONPATH": str(cluster.installation.packages), "SHARDGUARD_SHARDS_PER_GPU": "4"}
        result = cluster.run("srun", ONE, PYTHON, "-c", program, env=env)
        return {"env": variables(cluster, result.stdout), "told": said(cluster, result.stderr)}

    assert clusters.agree(standalone)["env"]["SHARDGUARD_FRACTION"] == "0.25"
