"""`--shardguard=grow`, through real sbatch, on simulated GPUs of 16 GiB. A context takes 400 MiB."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import time
from pathlib import Path

import pytest

from shardguard.sandbox.config import Layout
from tests.cluster.shorthand import said, slurm_release
from tests.helpers import cgroups
from tests.helpers.clusters import EMBEDDED, ESCAPE, PYTHON, TestCluster, wait_for
from tests.helpers.quick import slow
from tests.helpers.simgpu import SimulatedGpus

FILL, TAKE = f"{PYTHON} fill.py", f"{PYTHON} take.py"
GROW = "--shardguard=grow"
ONE = "-w n1 --gres=shard:1"
# The site's rules, by the job's name. A refused change leaves what a crash before that request would.
JOB_SUBMIT = """
function slurm_job_submit() return slurm.SUCCESS end
function slurm_job_modify(change, job, _, uid)
    local gres = change.tres_per_node
    if job.name == "no-changes" or (job.name == "no-gres" and gres) then return slurm.ERROR end
    if job.name == "no-types" and gres and gres:find("a100") then return slurm.ERROR end
    return slurm.SUCCESS
end
"""


def make_cluster(installation, folder, mib, layouts, **options):
    """Slurm delays a rerun by `cred_expire`, of which 5 seconds are the least."""
    gpus = SimulatedGpus(folder, mib, context_mib=400)
    cluster = TestCluster(installation, "timeout=30", gpus, layouts, **options)
    cluster.slurm_conf.update(
        AuthInfo=f"socket={cluster.folder}/munge/socket,cred_expire=5",
        GresTypes="gpu,shard,nic",
        JobSubmitPlugins="lua",
    )
    cluster.write_slurm_conf()
    (cluster.etc / "job_submit.lua").write_text(JOB_SUBMIT)
    for name in ("fill.py", "take.py"):
        Path(shutil.copy(Path(__file__).with_name(name), cluster.work)).chmod(0o644)
    return cluster


@pytest.fixture(scope="module")
def cluster(installation, public_module_path):
    """Two nodes, which see the same eight cards of 16 shards. So only small jobs may use n2."""
    gpus = Layout.of([("a100", 16)] * 8)
    layout = Layout(f"{gpus.gres},nic:64", (*gpus.lines, "Name=nic Count=64 Flags=CountOnly"))
    with make_cluster(installation, public_module_path, [16384] * 8, [layout] * 2) as cluster:
        yield cluster
        assert cluster.drained() == []


class Job:
    """A batch job whose script first prints its shards."""

    def __init__(self, cluster, flags, script, header="", **options):
        self._cluster, self._name = cluster, f"job-{time.monotonic_ns()}"
        first = "echo run=$SLURM_SHARDS_ON_NODE"
        (cluster.work / self._name).write_text(f"#!/bin/bash\n{header}\n{first}\n{script}\n")
        submit = ["sbatch", "--parsable", "-o", f"{self._name}.%a", *shlex.split(flags), self._name]
        submitted = cluster.run(*submit, **options)
        assert submitted.returncode == 0, submitted.stderr
        self.id = submitted.stdout.strip()

    def field(self, name):
        """For each task or component."""
        listing = ["squeue", "-h", "-r", "--states=all", "-j", self.id, "-O", f"{name}:200"]
        return [line.strip() for line in self._cluster.run(*listing).stdout.splitlines()]

    def wait(self):
        """Gives the state in which all of it has ended."""
        wait_for(
            lambda: time.sleep(0.2) or not {"PENDING", "RUNNING", "COMPLETING"} & {*self.field("State")}, 180
        )
        [state] = set(self.field("State"))
        return state

    def output(self, task="*"):
        return "".join(path.read_text() for path in self._cluster.work.glob(f"{self._name}.{task}"))

    def runs(self, task="*"):
        return [int(shards) for shards in re.findall(r"^run=(\d+)", self.output(task), re.MULTILINE)]

    def was_changed_by_its_user(self):
        log = self._cluster.log("slurmctld")
        return set(re.findall(rf"complete JobId={self.id} uid=(\d+)", log)) == set(self.field("UserID"))

    def told(self):
        return [
            line[len("shardguard: ") :] for line in said(self.output()) if re.search("requeue|grow", line)
        ]


def test_an_array_grows_to_its_needs_in_three_runs_and_its_dependents_wait(cluster, jobs):
    """The odd tasks allocate little by little, so each run reveals only that they need more than it had."""
    needs = [1024 + 13 * 1024 * task // 19 for task in range(20)]
    script = f"needs=({' '.join(map(str, needs))}); i=$SLURM_ARRAY_TASK_ID; "
    script += f"{FILL} ${{needs[i]}} $((i % 2 ? 64 : 99999))"
    array = Job(cluster, f"{ONE} {GROW} --array=0-19", f"{script} && touch filled.$i")
    after = {
        kind: Job(cluster, f"--kill-on-invalid-dep=yes --dependency={kind}:{array.id}", "echo filled.*")
        for kind in ("afterok", "afterany", "afternotok")
    }
    assert array.wait() == "COMPLETED"
    for task, need in enumerate(needs):
        runs = array.runs(task)
        assert runs[0] == 1 and 2 <= len(runs) <= 3 - (task % 2 == 0), (need, runs)
        assert all(later >= min(2 * earlier, 16) for earlier, later in zip(runs, runs[1:]))
        assert re.findall(r"requeueing this job with (\d+)", array.output(task)) == list(map(str, runs[1:]))
    assert (array.runs(0), array.runs(1), array.runs(19)) == ([1, 4], [1, 4], [1, 4, 16])
    for kind in ("afterok", "afterany"):
        assert (after[kind].wait(), after[kind].output().count("filled.")) == ("COMPLETED", 20)
    assert (after["afternotok"].wait(), after["afternotok"].output()) == ("CANCELLED", "")


def requeued(*counts):
    return [f"requeueing this job with {count} shards ({count} GiB)" for count in counts]


def cannot(reason):
    return [f"this job cannot grow: {reason}"]


G = f"{ONE} {GROW}"
SECOND_RUN = '[ "$SLURM_RESTART_COUNT" ] || { scontrol requeue $SLURM_JOB_ID; sleep 60; exit; }'
# The flags, the script, the shards of each run, the last state, and what the output says of growing.
CASES = {
    "grows": (f"{G} --comment=mine --gres=nic:2,shard", f"{FILL} 2000", [1, 4], "COMPLETED", requeued(4)),
    "is typed": (f"{G} --gres=shard:a100:3", f"{FILL} 9000", [3, 10], "COMPLETED", requeued(10)),
    "asks in gigabytes": (f"-w n1 {GROW} --shard-mem=2G", f"{FILL} 4000", [3, 6], "COMPLETED", requeued(6)),
    "fails in a step": (G, f"srun {FILL} 2000", [1, 4], "COMPLETED", requeued(4)),
    "aborts": (G, f"{FILL} 2000 || kill -ABRT $$", [1, 4], "COMPLETED", requeued(4)),
    "is quiet": (f"{G},quiet", f"{FILL} 2000", [1, 4], "COMPLETED", requeued(4)),
    "has been restarted": (G, f"{SECOND_RUN}; {FILL} 2000", [1, 1, 4], "COMPLETED", requeued(4)),
    "stops at its size": (
        f"{G}=6G",
        f"{FILL} 9000 64",
        [1, 2, 6],
        "FAILED",
        requeued(2, 6) + cannot("it needs more than grow=6 GiB"),
    ),
    "is known to pass its size": (
        f"{G}=6G",
        f"{FILL} 9000",
        [1],
        "FAILED",
        cannot("it needs more than grow=6 GiB"),
    ),
    "passes the GPU": (G, f"{FILL} 17000", [1], "FAILED", cannot("it needs more than the whole GPU")),
    "gives its step one shard": (
        G,
        f"srun --gres=shard:1 {FILL} 2000",
        [1, 4],
        "FAILED",
        requeued(4) + cannot("the step that ran out had only a part of its shards"),
    ),
    "may not be requeued": (
        f"{G} --no-requeue",
        f"{FILL} 2000",
        [1],
        "FAILED",
        cannot("it may not be requeued; submit it with --requeue"),
    ),
    "may not be changed": (
        f"{G} -J no-changes",
        f"{FILL} 2000",
        [1],
        "FAILED",
        cannot("cannot change it: Unspecified error"),
    ),
    "is refused its new shards": (
        f"{G} -J no-gres",
        f"{FILL} 2000",
        [1, 1],
        "FAILED",
        requeued(4)
        + cannot("cannot change its shards: Unspecified error")
        + cannot("its last requeue gave it no more shards"),
    ),
    "leaves the driver layer": (
        G,
        f"{FILL} 100; env {ESCAPE} LD_PRELOAD= {FILL} 100; exit 1",
        [1],
        "FAILED",
        cannot("only the driver layer tells a failure at the cap, and it missed a program"),
    ),
    "fails on its second node": (
        f"-N2 --gres=shard:1 {GROW}",
        f"{FILL} 100; srun -N1 -n1 -w n2 {FILL} 1000",
        [1],
        "FAILED",
        cannot("only its first node counts, and it did not fail at its cap there"),
    ),
    "did not ask": (ONE, f"{FILL} 2000", [1], "FAILED", []),
    "fits": (G, f"{FILL} 100", [1], "COMPLETED", []),
    "fails for another reason": (G, f"{FILL} 100; exit 1", [1], "FAILED", []),
    "recovers": (G, f"{FILL} 2000 || {FILL} 100", [1], "COMPLETED", []),
    "recovers and then fails": (G, f"{TAKE} 2000 100; exit 1", [1], "FAILED", []),
    "is cancelled": (
        G,
        f"trap 'exit 1' TERM; {FILL} 2000; scancel $SLURM_JOB_ID; sleep 60",
        [1],
        "CANCELLED",
        [],
    ),
    "is signalled": (G, f"{FILL} 2000; scancel -f -s USR1 $SLURM_JOB_ID; sleep 60", [1], "FAILED", []),
    "loses a child to a signal": (G, f"{FILL} 2000; sh -c 'kill -KILL $$'; exit", [1], "FAILED", []),
}


@pytest.fixture(scope="module")
def jobs(cluster):
    """They run side by side, so that their reruns' delays do not add up."""
    found = {"slow controller": fail_while_the_controller_is_stopped(cluster, lambda job: time.sleep(2))}
    found |= {name: Job(cluster, flags, script) for name, (flags, script, *_) in CASES.items()}
    found["header"] = Job(cluster, ONE, f"{FILL} 2000", header=f"#SBATCH {GROW}")
    found["full disk"] = Job(cluster, f"{G} -o /dev/full", f"{FILL} 2000 >/dev/null 2>&1")
    found["variable"] = Job(cluster, ONE, f"{FILL} 2000", env={"SHARDGUARD": "grow"})
    exports = "; ".join(f"export {name}={value}" for name, value in cluster.gpus.env().items())
    found["no exports"] = Job(cluster, f"{G} --export=NIL", f"{exports}; {FILL} 2000")
    # As the REST API submits it, with no plugin to read the variable.
    bare = cluster.work / "slurm.conf"
    bare.write_text((cluster.etc / "slurm.conf").read_text().replace("plugstack.conf", "none.conf"))
    found["exported"] = Job(cluster, ONE, f"{FILL} 2000", env={"SHARDGUARD": "grow", "SLURM_CONF": str(bare)})
    return found


@pytest.mark.parametrize("case", CASES)
def test_a_job_that(jobs, case):
    job = jobs[case]
    state = job.wait()
    assert (job.runs(), state, job.told()) == CASES[case][2:], job.output()


@pytest.mark.parametrize("way", ["header", "variable", "exported", "no exports"])
def test_each_way_to_ask_grows_the_job_and_keeps_its_output(jobs, way):
    assert (jobs[way].wait(), jobs[way].runs()) == ("COMPLETED", [1, 4]), jobs[way].output()


def test_a_job_whose_output_is_full_still_grows(jobs):
    assert (jobs["full disk"].wait(), jobs["full disk"].field("RestartCnt")) == ("COMPLETED", ["1"])


def test_a_grown_job_keeps_its_comment_its_other_gres_and_its_choice_of_gpus(jobs):
    job = jobs["grows"]
    job.wait()
    assert job.field("Comment") == ["mine"]
    assert re.sub("gres[:/]", "", job.field("tres-per-node")[0]) == "nic:2,shard:4"
    assert job.was_changed_by_its_user()


@slow
def test_jobs_of_several_nodes_or_components_grow_and_sbatch_waits_for_the_last_run(cluster, jobs):
    for job in jobs.values():
        job.wait()
    spread = Job(cluster, f"-N2 --gres=shard:1 {GROW}", f"srun {FILL} 1000")
    header = f"#SBATCH {GROW} --gres=shard:1\n#SBATCH hetjob\n#SBATCH --gres=shard:2"
    parts = Job(cluster, "", f"{FILL} 1000", header=header)
    waited = Job(cluster, f"{G} --wait", f"{FILL} 1000")
    assert waited.runs() == [1, 4]
    for job in (spread, parts):
        assert (job.wait(), job.runs()) == ("COMPLETED", [1, 4]), job.output()
    assert [gres[-7:] for gres in parts.field("tres-per-node")] == ["shard:4", "shard:2"]


@pytest.mark.skipif(slurm_release() < (23, 11), reason="older releases have no --tres-per-task for shards")
def test_a_job_with_shards_per_task_fails_as_it_would_have_and_says_why(cluster):
    job = Job(cluster, f"-w n1 -n1 --tres-per-task=gres/shard:1 {GROW}", f"{FILL} 2000")
    reason = "only shards per node can, as --gres asks for them, not shards per task"
    assert (job.wait(), job.runs(), job.told(), job.field("Restartcnt")) == (
        "FAILED",
        [1],
        cannot(reason),
        ["0"],
    )


def test_srun_says_that_it_cannot_grow(cluster):
    result = cluster.run("srun", *f"{G} {FILL} 2000".split())
    assert result.returncode == 3
    assert "shardguard: this job cannot grow: only a batch script's job can" in said(result.stderr)


def fail_while_the_controller_is_stopped(cluster, until):
    gate = cluster.work / f"gate-{time.monotonic_ns()}"
    job = Job(
        cluster, G, f"until [ -e {gate} ]; do sleep 0.1; done; {FILL} 2000 || {{ echo failing; exit 1; }}"
    )
    wait_for(job.runs)
    os.kill(cluster.pid("slurmctld"), signal.SIGSTOP)
    try:
        gate.touch()
        wait_for(lambda: "failing" in job.output())
        until(job)
    finally:
        os.kill(cluster.pid("slurmctld"), signal.SIGCONT)
    return job


def test_a_slow_controller_only_delays_the_growth(jobs):
    job = jobs["slow controller"]
    assert (job.wait(), job.runs()) == ("COMPLETED", [1, 4])


@slow
def test_a_silent_controller_leaves_the_job_failed_and_told(cluster):
    job = fail_while_the_controller_is_stopped(cluster, lambda job: wait_for(job.told, 60))
    assert (job.wait(), job.runs()) == ("FAILED", [1])
    assert job.told()[0].startswith("this job cannot grow: cannot ask the controller")


def test_a_policy_that_is_killed_leaves_the_job_failed(cluster):
    def kill(job):
        time.sleep(2)
        for pid in wait_for(lambda: cluster.named("shardguard")):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    job = fail_while_the_controller_is_stopped(cluster, kill)
    assert (job.wait(), job.runs()) == ("FAILED", [1])


@slow
def test_a_job_that_times_out_is_left_alone(cluster):
    job = Job(cluster, f"{G} --time=1", f"trap 'exit 1' TERM; {FILL} 2000; sleep 600")
    assert (job.wait(), job.runs(), job.told()) == ("TIMEOUT", [1], [])


def test_among_unlike_gpus_a_job_keeps_the_type_that_its_new_shards_were_counted_for(
    installation, public_path
):
    """Slurm prefers the t4, whose two shards would be less than the one that was too small."""
    layout = Layout.of([("t4", 4), ("a100", 4)])
    with make_cluster(installation, public_path, [16384, 81920], [layout], embedded=not EMBEDDED) as cluster:
        busy = cluster.hold("--gres=shard:t4:4")
        job, refused = (Job(cluster, f"{G} -J {name}", f"srun {FILL} 30000") for name in ("free", "no-types"))
        wait_for(lambda: job.runs() and refused.runs())
        cluster.cancel(busy)
        assert (job.wait(), job.runs()) == ("COMPLETED", [1, 2]), job.output()
        assert job.field("tres-per-node")[0].endswith("shard:a100:2")
        refused.wait()
        assert "cannot name its type of GPU" in refused.output()
        assert refused.runs()[:2] == [1, 2]


def grows_as_its_user(cluster):
    job = Job(cluster, G, f"{FILL} 5000")
    assert (job.wait(), job.runs(), cluster.drained()) == ("COMPLETED", [1, 2], []), job.output()
    assert job.was_changed_by_its_user()


@slow
@cgroups.MARKS[0]
@cgroups.MARKS[1]
def test_an_embedded_policy_outlasts_the_requeues_signals_to_the_steps_cgroup(installation, public_path):
    options = {"embedded": True, "slurm_conf": cgroups.SLURM_CONF}
    with cgroups.constrained(
        make_cluster(installation, public_path, [16384] * 2, None, **options)
    ) as cluster:
        grows_as_its_user(cluster)


@slow
@pytest.mark.root
@pytest.mark.skipif(slurm_release() < (23, 11), reason="auth/slurm came with Slurm 23.11")
@pytest.mark.parametrize("embedded", [False, True])
def test_with_slurms_own_key_the_policy_still_acts_as_the_user(installation, public_path, embedded):
    options = {"embedded": embedded, "auth": "slurm", "configless": True}
    with make_cluster(installation, public_path, [16384], None, **options) as cluster:
        grows_as_its_user(cluster)
