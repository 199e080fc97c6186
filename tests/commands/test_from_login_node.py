"""`status JOBID`, `status --me`, `explain` and `fit`, on a machine with no `state_dir` and no GPU driver."""

import json
import pwd
import shutil

import pytest

from shardguard.sandbox.cluster import public_folder
from shardguard.sandbox.config import TWO_A100
from tests.cluster.shorthand import slurm_release
from tests.commands.running import HOSTILE, HOSTILE_SHOWN, MIB, report, rows, shardguard
from tests.helpers.clusters import OTHER_USER, PYTHON, TestCluster, wait_for
from tests.helpers.quick import slow
from tests.helpers.simgpu import SimulatedGpus
from tests.site.monitor.actors import as_sites_run_it

pytestmark = pytest.mark.root

LINE = "layers=env,python,driver,view gpu_memory=16G shard_layouts=a100:4+4"
TAKE = """
import ctypes, os, sys, time
cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
size = int(sys.argv[1]) + 100 * int(os.environ.get("SLURM_ARRAY_TASK_ID", os.environ["SLURM_NODEID"]))
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), cuda.cuCtxSetCurrent(context)
assert cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size << 20)) == 0
time.sleep(600)
"""


class NodesApart(TestCluster):
    """Each node has simulated cards of its own, and a task prolog that prints a banner."""

    def __init__(self, installation, folder):
        self.cards = {node: SimulatedGpus(folder / node, memory_mib=[16384] * 2) for node in ("n1", "n2")}
        prolog = folder / "prolog"
        prolog.write_text(
            f"#!/bin/sh\necho export LD_LIBRARY_PATH={folder}/$SLURMD_NODENAME\necho 'print {{ welcome }}'\n"
        )
        prolog.chmod(0o755)
        options = as_sites_run_it(TaskProlog=str(prolog), PrivateData="jobs")
        super().__init__(installation, LINE, layouts=[TWO_A100] * 2, **options)
        (self.work / "take.py").write_text(TAKE)

    def start_daemon(self, name):
        self._daemon_env = self.cards[name].env() if name in self.cards else {}
        super().start_daemon(name)

    def holders(self):
        held = (cards.processes(gpu).values() for cards in self.cards.values() for gpu in (0, 1))
        return sum(size > 0 for sizes in held for size in sizes)

    def submit(self, *flags, script, holders=1, user=None):
        """Gives the job's id once that many more processes hold their memory."""
        expected = self.holders() + holders
        script = script.replace("take ", f"{PYTHON} take.py ")
        result = self.run("sbatch", "--parsable", "-o", "%j.out", *flags, "--wrap", script, user=user)
        assert result.returncode == 0, result.stderr
        wait_for(lambda: self.holders() == expected, timeout=60)
        return result.stdout.strip()

    def login(self, user=None):
        """Options with which a command sees an empty `state_dir`, as on a login node."""
        account = pwd.getpwnam(user or self.user)
        become = f"setpriv --reuid={account.pw_uid} --regid={account.pw_gid} --clear-groups"
        script = f'mount -t tmpfs -o mode=755 none {self.state_dir} && exec {become} "$@"'
        return {"inside": ("unshare", "--mount", "sh", "-c", script, "sh"), "user": "root"}

    def steps_so_far(self):
        return sum(
            " step=batch " not in line and " step=" in line for n in self.nodes for line in self.logged(n)
        )


@pytest.fixture(scope="module")
def shared(installation):
    folder = public_folder("shardguard-gpus-")
    with NodesApart(installation, folder) as cluster:
        wait_for(lambda: all(gpu.uuid for node in cluster.nodes for gpu in cluster.devices(node)))
        yield cluster
    shutil.rmtree(folder)


@pytest.fixture
def cluster(shared):
    yield shared
    for cards in shared.cards.values():
        cards.set_nvml_faults()
    shared.run("scancel", "--partition=gpu", user="root")
    shared.wait_until_empty()


def uses(found):
    """(job, node): (MiB used, MiB of budget)."""
    return {
        (job["label"], gpu["node"]): (
            gpu["used_bytes"] and gpu["used_bytes"] // MIB,
            gpu["budget_bytes"] // MIB,
        )
        for job in found["jobs"]
        for gpu in job["gpus"]
    }


def test_a_job_on_two_nodes_shows_its_use_on_each_and_notices_nothing(cluster):
    job = cluster.submit("-N2", "--shard-mem=3G", "-J", "train", script="srun take 2048", holders=2)
    output = (cluster.work / f"{job}.out").read_text()
    result = shardguard(cluster, "status", job, **cluster.login())
    assert (result.returncode, result.stderr) == (0, "")
    assert rows(result.stdout)[1:] == [
        f"{job} train n1 0 a100 1/4 2048 MiB 4096 MiB █████░░░░░ 50%",
        f"{job} train n2 0 a100 1/4 2148 MiB 4096 MiB ██████░░░░ 52%",
        "",
    ]
    assert uses(report(cluster, "status", job, "--node=n2", **cluster.login())) == {(job, "n2"): (2148, 4096)}
    assert cluster.holders() == 2 and (cluster.work / f"{job}.out").read_text() == output

    lines = rows(shardguard(cluster, "explain", job, **cluster.login()).stdout)
    cap = next(n for n, line in enumerate(lines) if line.startswith("cap 3584 MiB"))
    assert lines[cap + 1] == (
        "in use 2048 MiB now, by the job's 1 process, with CUDA's own memory: 50% of the job's budget"
    )
    (gpu,) = report(cluster, "explain", job, "--node=n2", **cluster.login())["gpus"]
    assert (gpu["used_bytes"], gpu["cap_bytes"]) == (2148 * MIB, 3584 * MIB)


def test_me_shows_each_of_my_shard_jobs_with_one_step_for_each_node(cluster):
    assert shardguard(cluster, "status", "--me", **cluster.login()).stdout.startswith(
        "You have no running job"
    )
    array = cluster.submit("--array=1-3", "-wn1", "--gres=shard:1", script="take 1000", holders=3)
    named = cluster.submit("-wn2", "--gres=shard:2", "-J", HOSTILE + "é" * 300, script="take 5000")
    whole = cluster.submit("-wn2", "--gres=gpu:1", script="take 9000")
    cluster.submit("-wn1", "--gres=shard:1", script="take 700", user=OTHER_USER)
    cluster.hold("-J", "shard")
    before = cluster.steps_so_far()

    found = report(cluster, "status", "--me", **cluster.login())
    elements = {(f"{array}_{n}", "n1"): (1000 + 100 * n, 4096) for n in (1, 2, 3)}
    assert uses(found) == {**elements, (named, "n2"): (5000, 8192)} and len(found["jobs"]) == 4
    assert cluster.steps_so_far() - before == 2
    assert found["jobs"][3]["name"] == HOSTILE + "é" * 300
    assert HOSTILE_SHOWN in shardguard(cluster, "status", named, **cluster.login()).stdout
    assert uses(report(cluster, "status", array, **cluster.login())) == elements
    one = report(cluster, "status", f"{array}_2", **cluster.login())
    assert uses(one) == {(f"{array}_2", "n1"): (1200, 4096)}
    assert "9000 MiB - no shards" in rows(shardguard(cluster, "status", whole, **cluster.login()).stdout)[1]


@slow
def test_each_part_of_a_heterogeneous_job_is_shown(cluster):
    parts = ["-wn1", "--gres=shard:1", ":", "-wn2", "--gres=shard:2"]
    script = "srun take 1000 & srun --het-group=1 take 6000"
    job = cluster.submit(*parts, script=script, holders=2)
    second = {(f"{job}+1", "n2"): (6000, 8192)}
    found = report(cluster, "status", job, **cluster.login())
    assert uses(found) == {(f"{job}+0", "n1"): (1000, 4096), **second}
    assert uses(report(cluster, "status", f"{job}+1", **cluster.login())) == second
    assert report(cluster, "explain", f"{job}+1", **cluster.login())["gpus"][0]["used_bytes"] == 6000 * MIB


def test_jobs_of_srun_and_salloc_are_shown_whatever_the_callers_variables(cluster):
    srun = cluster.popen("srun", "-wn1", "--shard-mem=5G", PYTHON, "take.py", "3000")
    wait_for(lambda: cluster.holders() or srun.poll() is not None)
    assert srun.poll() is None, srun.communicate()
    assert cluster.run("salloc", "--no-shell", "-wn2", "--shard-mem=1G").returncode == 0
    env = {"SHARDGUARD": "off", "SLURM_JOB_ID": "1", "SLURM_NTASKS": "9", "SLURM_GRES": "none"}
    found = report(cluster, "status", "--me", env=env, **cluster.login())
    assert [used for used, _ in uses(found).values()] == [3000, 0]
    assert [gpu["policy"] for job in found["jobs"] for gpu in job["gpus"]][1] == "enforced"


@pytest.mark.skipif(slurm_release() < (23, 11), reason="Slurm has per-task shards from 23.11 on")
def test_a_job_with_shards_for_each_task_is_shown(cluster):
    job = cluster.submit("-wn1", "-n2", "--tres-per-task=gres/shard:1", script="srun take 500", holders=2)
    assert uses(report(cluster, "status", "--me", **cluster.login())) == {(job, "n1"): (1000, 8192)}


def test_on_the_jobs_node_no_step_is_started(cluster):
    job = cluster.submit("-wn1", "--gres=shard:1", "--shardguard=off", script="take 5000")
    before, on_node = cluster.steps_so_far(), {"SLURMD_NODENAME": "n1", **cluster.cards["n1"].env()}
    for user in (cluster.user, "root"):
        shown = shardguard(cluster, "status", job, env=on_node, user=user).stdout
        assert rows(shown)[1].endswith("5000 MiB 4096 MiB ██████████ 122% OVER, opted out")
    assert report(cluster, "explain", job, env=on_node)["gpus"][0]["used_bytes"] == 5000 * MIB
    assert cluster.steps_so_far() == before
    found = report(cluster, "status", job, "--tolerance=1G", **cluster.login())
    assert found["jobs"][0]["gpus"][0]["over"] is False


def test_what_cannot_be_read_is_unknown_and_says_why(cluster):
    job = cluster.submit("-wn1", "--gres=shard:1", script="take 1000")

    def why(user=None):
        (found,) = report(cluster, "status", job, status=3, **cluster.login(user))["jobs"]
        assert [gpu["used_bytes"] for gpu in found["gpus"]] in ([], [None])
        assert report(cluster, "explain", job, **cluster.login(user))["gpus"][0]["used_bytes"] is None
        return found["problems"]["n1"]

    assert "only the job's owner" in why("root")
    cluster.cards["n1"].set_nvml_faults("init")
    assert "NVML cannot start" in why()
    assert cluster.run("scontrol", "suspend", job, user="root").returncode == 0
    assert "suspended" in why()
    lines = rows(shardguard(cluster, "status", "--me", **cluster.login()).stdout)
    assert lines[1] == f"{job} n1 ?" and lines[2].startswith(f"shardguard: job {job} on n1: Slurm starts no")


@slow
def test_where_no_step_sees_the_other_jobs_use_each_gets_its_own_up_to_a_limit(cluster):
    cluster.submit("--array=1-10", "--gres=shard:1", script="take 100", holders=10)
    for cards in cluster.cards.values():
        cards.set_nvml_faults("use_unknown")
    before = cluster.steps_so_far()
    jobs = report(cluster, "status", "--me", status=3, **cluster.login())["jobs"]
    left_out = [job for job in jobs if "at most 8 steps" in str(job["problems"])]
    assert (len(jobs), len(left_out), cluster.steps_so_far() - before) == (10, 2, 8)


def test_a_job_that_has_nothing_to_show_is_one_clear_line(cluster):
    def error(*arguments, user=None):
        return report(cluster, "status", *arguments, status=3, **cluster.login(user))["error"]

    job = cluster.hold("-wn1", "--gres=shard:1")
    assert f"Slurm does not list job {job}" in error(job, user=OTHER_USER)  # under PrivateData
    assert "does not run on n2, but on n1" in error(job, "--node=n2")
    assert "asked for no GPU" in error(cluster.hold())
    assert "it is pending" in error(cluster.run("sbatch", "--parsable", "-H", "--wrap=true").stdout.strip())
    for arguments in ([job, "--me"], ["--me", "--watch"], ["1;id"]):
        assert shardguard(cluster, "status", *arguments).returncode == 2


def test_fit_and_shard_mem_need_only_the_plugstack_line(cluster):
    login = cluster.login()
    assert shardguard(cluster, "fit", "4G", "--flags", **login).stdout == "--gres=shard:a100:2\n"
    result = cluster.run(
        *login["inside"], "srun", "--shard-mem=4G", "shardguard", "explain", "--json", user="root"
    )
    (gpu,) = json.loads(result.stdout.removeprefix("{ welcome }"))["gpus"]
    assert (gpu["cap_bytes"], gpu["used_bytes"]) == (7680 * MIB, 0)
