"""Jobs that start under a release, and go on after `make install` has put the present build over it."""

import json
import shlex
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.helpers.clusters import TWO_A100, make_install, parse_env, wait_for
from tests.helpers.simgpu import SimulatedGpus
from tests.jobs.frameworks import environments
from tests.site.compat import released
from tests.site.compat.tasks import VARIABLES, Task

MIB = 1 << 20
SUCCESS, OUT_OF_MEMORY = "0", "2"
NODES = {"slurmd left running": "n1", "slurmd restarted": "n2"}
USERS_OWN = {"PYTHONPATH": "/x", "PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}
SHOW = "cat /proc/self/environ"  # which has the entries that the library hides
FRACTIONS = ("SHARDGUARD_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION", "PYTORCH_ALLOC_CONF")
LATER_STEPS = {"same": "", "smaller": "--gres=shard:1", "off": "--shardguard=off"}


def start_jobs(cluster, node, programs, view):
    """A batch job with 2 of 4 shards of a simulated 16 GiB GPU, with steps in it; and one that opted out."""
    at = shlex.quote(f"{cluster.work}/{node}")
    script = f"{SHOW} >{at}.batch; touch {at}.started; until [ -e upgraded ]; do sleep 0.1; done\n"
    for name, flags in LATER_STEPS.items():
        script += f"srun --overlap {flags} {SHOW} >{at}.{name}\n"
    script += f"touch {at}.done; exec sleep 600"
    submit = ["sbatch", "--parsable", "-w", node, "--gres=shard:2", "-o", f"{node}.out", "--wrap", script]
    job = cluster.run(*submit, env=USERS_OWN).stdout.strip()
    wait_for((cluster.work / f"{node}.started").exists)

    def step(program, *arguments):
        return Task(cluster, [f"--jobid={job}", "--overlap"], programs / program, *arguments)

    return SimpleNamespace(
        cluster=cluster,
        node=node,
        view=view,
        id=int(job),
        step=step,
        env=lambda name: parse_env((cluster.work / f"{node}.{name}").read_text()),
        holder=step("hold.py"),
        pythons={hook: step("import_late.py", hook) for hook in ("waiting", "loaded")},
        opted_out=Task(cluster, ["-w", node, "--gres=shard:1", "--shardguard=off"], programs / "hold.py"),
    )


def start_pytorch_job(cluster, programs):
    """A batch job with one shard, whose greedy programs take turns. Gives its id."""
    python, greedy = environments.python(environments.NEW_TORCH), programs / "greedy_torch.py"
    script = f"""
        {python} {greedy} imported import-first & first=$!
        {python} {greedy} started &
        until [ -e imported.ready ] && [ -e started.ready ] && [ -e upgraded ]; do sleep 0.1; done
        touch imported.go; wait $first
        touch started.go; wait
        touch hook.go no-hook.go step.go step-no-hook.go off.go
        {python} {greedy} hook
        {python} -E {greedy} no-hook
        srun {python} {greedy} step
        srun {python} -E {greedy} step-no-hook
        srun --shardguard=off {python} {greedy} off
    """
    submit = ["sbatch", "--parsable", "-w", "n1", "--gres=shard:1", "-o", "pytorch.out", "--wrap", script]
    job = cluster.run(*submit).stdout.strip()
    wait_for(lambda: len(list(cluster.work.glob("*.ready"))) == 2, timeout=120)
    return job


def upgrade(folder, start_cluster, commit, view):
    installed = released.install(folder / f"upgraded-{view}", commit)
    gpus = SimulatedGpus(folder / f"gpus-upgrade-{view}", [16384, 16384], context_mib=512)
    line = "layers=env,python,driver,view" if view else "layers=env,python,driver"
    cluster = start_cluster(line, gpus=gpus, installation=installed, layouts=[TWO_A100] * 2)
    jobs = {node: start_jobs(cluster, node, folder / "programs", view) for node in NODES.values()}
    pytorch = view and start_pytorch_job(cluster, folder / "programs")

    result = make_install(f"PREFIX={installed.prefix}")
    assert result.returncode == 0, result.stdout + result.stderr
    cluster.stop_daemon("n2")
    cluster.start_daemon("n2")
    (cluster.work / "upgraded").touch()
    wait_for(lambda: all((cluster.work / f"{node}.done").exists() for node in jobs), timeout=120)
    wait_for(lambda: not (pytorch and cluster.run("squeue", "-h", "-j", pytorch).stdout), timeout=300)
    return jobs


@pytest.fixture(scope="module")
def from_first_release(folder, start_module_cluster):
    return upgrade(folder, start_module_cluster, released.FIRST, view=False)


@pytest.fixture(scope="module")
def from_last_release(folder, start_module_cluster):
    return upgrade(folder, start_module_cluster, None, view=True)


@pytest.fixture(params=list(product(["from_first_release", "from_last_release"], NODES)), ids=", ".join)
def job(request):
    release, node = request.param
    return request.getfixturevalue(release)[NODES[node]]


@pytest.mark.parametrize(
    ("name", "held", "limit"),
    [
        ("imported", 3584, 3584),  # the released library and hook
        ("started", 3584, 3584),  # the released library, and the present hook
        ("hook", 3584, 3584),  # both present, under the released plan and variables
        ("no-hook", 3584, 3584),
        ("step", 3584, None),  # the present plan leaves the whole budget to the library
        ("step-no-hook", 3584, None),
        ("off", 5120, None),
    ],
)
def test_pytorch_in_a_job_of_the_last_release_gets_its_share_exactly_once(
    from_last_release, name, held, limit
):
    output = (from_last_release["n1"].cluster.work / "pytorch.out").read_text()
    assert f"{name}: held {held} MiB, limit {limit}" in output.splitlines(), output
    assert "not capped" not in output


def test_a_later_step_gets_the_cap_that_the_batch_script_has_and_no_second_notice(job):
    before, after = job.env("batch"), job.env("same")
    names = [name for name in VARIABLES if name not in ("SHARDGUARD_PLAN", "SHARDGUARD_WROTE", "LD_PRELOAD")]
    if job.view:  # the release's fractions were of the visible card
        assert [before[name][-6:] for name in FRACTIONS] == ["0.9375"] * 3
        before.update({name: before[name].replace("0.9375", "0.46875") for name in FRACTIONS})
    assert {name: after.get(name) for name in names} == {name: before.get(name) for name in names}
    assert after["SHARDGUARD_LIMIT_MB"] == "7680" and after["LD_PRELOAD"].count("libshardguard.so") == 1
    output = (job.cluster.work / f"{job.node}.out").read_text()
    assert output.count("may use 7.5 GiB") == 1
    assert job.view or "has 8 GiB" not in output  # under view the fraction has changed, which counts as news


def test_a_later_step_with_fewer_shards_replaces_the_old_cap(job):
    env = job.env("smaller")
    assert env["PYTORCH_ALLOC_CONF"] == "max_split_size_mb:64,per_process_memory_fraction:0.21875"
    assert env["CUPY_GPU_MEMORY_LIMIT"] == str(3584 * MIB)


def test_opting_out_undoes_what_the_release_wrote(job):
    env = job.env("off")
    assert "libshardguard.so" in job.env("batch")["LD_PRELOAD"]
    assert "libshardguard.so" not in env.pop("LD_PRELOAD", "")  # the sandbox's srun has an entry of its own
    assert {name: env[name] for name in env if name in VARIABLES or "SHARDGUARD_WAS_" in name} == USERS_OWN


@pytest.mark.parametrize("hook", ["waiting", "loaded"])
def test_a_python_that_started_before_is_capped_when_it_imports_a_framework_after(job, hook):
    seen = 8192 if job.view else 16384
    assert int(float(job.pythons[hook].ask("import")) * seen) == 7680
    assert "not capped" not in job.pythons[hook].end()


def test_the_old_and_the_new_driver_library_share_one_ledger(job):
    old, new = job.holder, job.step("hold.py")
    replaced = ["libshardguard.so (deleted)" in Path(f"/proc/{t.pid}/maps").read_text() for t in (old, new)]
    assert replaced == [True, False]
    # The budget is 8192 MiB, and each context counts 512.
    assert [old.ask(4096), new.ask(3074), new.ask(3072)] == [SUCCESS, OUT_OF_MEMORY, SUCCESS]
    assert old.ask(2) == OUT_OF_MEMORY
    new.end()
    assert old.ask(2) == SUCCESS
    old.end()


def test_status_reads_the_inventory_and_roots_record_of_an_old_step(job):
    """Where slurmd was left running, the released keeper is still the inventory's only writer."""
    result = job.cluster.run("shardguard", "status", "--json", "--node", job.node, user="root")
    assert result.returncode == 0, result.stdout + result.stderr
    gpus = json.loads(result.stdout)["gpus"]
    assert [(gpu["uuid"], gpu["shards"]) for gpu in gpus] == [(uuid, 4) for uuid in job.cluster.gpus.uuids]
    # The two nodes share the simulated cards, so the other node's jobs are listed too, without shards.
    held = [(each["shards"], each["policy"]) for gpu in gpus for each in gpu["jobs"] if each["shards"]]
    assert sorted(held) == [(1, "opted_out"), (2, "enforced")]


def test_a_new_job_is_capped_by_the_inventorys_size_and_no_node_is_drained(job):
    env = job.cluster.srun("-w", job.node, "--gres=shard:1").env
    assert env["SHARDGUARD_LIMIT_MB"] == "3584" and ",GPU-" in env["SHARDGUARD_PLAN"]
    assert job.cluster.drained() == []
