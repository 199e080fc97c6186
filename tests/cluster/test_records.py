"""Root's record of a job, with PrivateData, and from Slurm 23.11 with the rate limit and auth/slurm."""

import os
import re
import shutil
import signal
import stat
import subprocess
import time

import pytest

from shardguard.plan import Plan
from shardguard.sandbox.cluster import public_folder
from shardguard.sandbox.config import Layout
from shardguard.state.job_folders import JobFolders
from tests.cluster.shorthand import ONE, SHOW, SRUN, THREE, TWO, caps, said, slurm_release
from tests.helpers.clusters import OTHER_USER, wait_for
from tests.helpers.quick import slow
from tests.helpers.simgpu import MIB, SimulatedGpus
from tests.site.monitor.actors import Watch, as_sites_run_it

LAYOUTS = [*[Layout.of([("a100", 4)] * 4)] * 3, Layout.of([("t4", 16)] * 4)]
PAUSE = "touch waiting; until [ -e go ]; do sleep 0.02; done; rm waiting go"


@pytest.fixture(scope="module")
def shared_cluster(start_module_cluster):
    folder = public_folder("shardguard-gpus-")
    gpus = SimulatedGpus(folder, [16384] * 4)
    yield start_module_cluster(gpus=gpus, layouts=LAYOUTS, **as_sites_run_it(PrivateData="jobs"))
    shutil.rmtree(folder)


def as_root(cluster, *command):
    result = cluster.run(*command, user="root")
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def submit(cluster, script, *flags, **options):
    result = cluster.run("sbatch", "--parsable", "-o", "%j.out", *flags, "--wrap", script, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def output(cluster, job):
    path = cluster.work / f"{job}.out"
    return path.read_text() if path.exists() else ""


def users_requests(cluster):
    found = re.search(rf"^\s+{cluster.user} +\( *\d+\) count:(\d+)", as_root(cluster, "sdiag"), re.MULTILINE)
    return int(found[1]) if found else 0


def requests_of(cluster, action):
    """(for one job, for the whole queue) that `action` leads to. It must not run squeue."""
    before = cluster.requests()
    action()
    return tuple(now - then for now, then in zip(cluster.requests(), before))


@pytest.mark.parametrize("between", [";", "&"], ids=["in turn", "at once"])
def test_a_job_costs_one_request_for_each_node_however_many_steps_it_has(cluster, between):
    def run():
        script = f"{SRUN} --overlap {SHOW} {between} " * 6 + "wait; echo done"
        job = submit(cluster, script, "--gres=shard:1", "-wn[1-2]", user="root")
        wait_for(lambda: "done" in output(cluster, job), timeout=60)
        assert caps(output(cluster, job)) == [ONE] * 12

    assert requests_of(cluster, run) == (2, 0)


@pytest.mark.root
@pytest.mark.parametrize("setting", ["exempt_users=nobody", pytest.param("partitions=other", marks=slow)])
def test_an_exempt_array_stays_uncapped_and_spends_none_of_its_users_requests(cluster, setting):
    cluster.configure(setting)
    before, first = users_requests(cluster), len(cluster.logged("n4"))
    flags = ["--array=1-64", "--gres=shard:1", "-wn4", "--open-mode=append", "-o", "array.out"]
    cluster.run("rm", "-f", "array.out")
    submit(cluster, SHOW, *flags)
    wait_for(lambda: len(caps(output(cluster, "array"))) == 64, timeout=120)
    assert caps(output(cluster, "array")) == ["none"] * 64
    assert users_requests(cluster) - before == 1  # sbatch
    assert [line for line in cluster.logged("n4")[first:] if "silent" in line] == []


@pytest.mark.parametrize(
    ("count", "controller"),
    [(6, "silent"), *(pytest.param(30, how, marks=slow) for how in ("silent", "limited"))],
)
def test_steps_that_start_at_once_hold_one_budget_between_them(cluster, count, controller):
    cluster.configure("layers=driver headroom=0 timeout=6 quiet=yes on_error=fail")
    gate = cluster.work / f"gate-{count}-{controller}"
    gate.mkdir()
    gate.chmod(0o777)
    prolog = gate / "prolog.sh"
    prolog.write_text(f"#!/bin/sh\ntouch {gate}/granted$$\nuntil [ -e {gate}/go ]; do sleep 0.1; done\n")
    prolog.chmod(0o755)
    take = f"sleep 600 | {SRUN} -u --overlap --prolog={prolog} {cluster.gpus.take_gpu_memory} --hold 1024"
    job = submit(cluster, f"{take} & " * count + "wait", "--gres=shard:1", "-wn1")
    wait_for(lambda: len(list(gate.glob("granted*"))) == count, timeout=180)
    before = cluster.launches()
    (cluster.state_dir / f"n1/jobs/{job}/record").unlink()
    os.kill(cluster.pid("slurmctld"), signal.SIGSTOP if controller == "silent" else 0)
    try:
        (gate / "go").touch()
        results = r"(?:took|after) (\d+) MiB"
        wait_for(lambda: len(re.findall(results, output(cluster, job))) == count, timeout=60)
    finally:
        os.kill(cluster.pid("slurmctld"), signal.SIGCONT)
    assert sum(map(int, re.findall(results, output(cluster, job)))) == 4096
    assert (cluster.launches() - before)["no_record"] == (count if controller == "silent" else 0)


@pytest.mark.root
def test_a_record_is_for_those_to_whom_slurm_would_show_the_job(cluster, start_cluster):
    for site, others_can_read in ((cluster, False), (start_cluster(), True)):
        job = site.hold("--gres=shard:1", "-wn1", "-J", "a\nuid=0 100%")
        record = site.state_dir / f"n1/jobs/{job}/record"
        wait_for(record.exists)
        assert JobFolders(str(site.state_dir), "n1", 0).record(int(job)).name == "a\nuid=0 100%"
        assert site.run("cat", record).returncode == 0
        assert (site.run("cat", record, user=OTHER_USER).returncode == 0) == others_can_read
        assert (job in site.run("squeue", "-h", "-o%i", user=OTHER_USER).stdout.split()) == others_can_read
        assert (
            site.run("sh", "-c", f"echo >>{record} || chmod 666 {record} || rm -f {record}").returncode != 0
        )


def test_a_requeued_job_is_asked_about_again_on_each_node(cluster):
    """The second node has no batch script, and its first step is not the job's first."""
    steps = f"{SHOW}; {SRUN} -N1 -wn1 {SHOW}; {SRUN} -N1 -wn2 {SHOW}; exec sleep 600"
    job = submit(cluster, steps, "--gres=shard:1", "-wn[1-2]", "--requeue", "--open-mode=append", user="root")
    wait_for(lambda: len(caps(output(cluster, job))) == 3)
    wait_for((cluster.state_dir / f"n2/recent/{job}").exists)
    as_root(cluster, "scontrol", "requeuehold", job)
    wait_for(lambda: as_root(cluster, "squeue", "-h", "-j", job, "-o%t") == "PD")
    as_root(cluster, "scontrol", "update", f"JobId={job}", "Gres=shard:3", "StartTime=now+2")
    as_root(cluster, "scontrol", "release", job)
    wait_for(lambda: len(caps(output(cluster, job))) == 6, timeout=60)
    assert caps(output(cluster, job)) == [ONE] * 3 + [THREE] * 3


def test_a_step_from_outside_a_requeued_job_does_not_bring_back_the_first_runs_record(cluster):
    """Such a step has no SLURM_RESTART_COUNT. It has one shard, which the old record would allow."""
    budget = "sh -c 'echo budget=$SHARDGUARD_PLAN'"
    script = f'[ -z "$SLURM_RESTART_COUNT" ] || {{ {PAUSE}; }}; {SRUN} -N1 -wn2 {SHOW}; exec sleep 600'
    job = submit(
        cluster, script, "--gres=shard:1", "-wn[1-2]", "--requeue", "--open-mode=append", user="root"
    )
    wait_for((cluster.state_dir / f"n2/recent/{job}").exists)
    as_root(cluster, "scontrol", "requeuehold", job)
    wait_for(lambda: as_root(cluster, "squeue", "-h", "-j", job, "-o%t") == "PD")
    as_root(cluster, "scontrol", "update", f"JobId={job}", "Gres=shard:3", "StartTime=now+2")
    as_root(cluster, "scontrol", "release", job)
    wait_for((cluster.work / "waiting").exists, timeout=60)
    outside = f"{SRUN} --jobid={job} --overlap -N1 --gres=shard:1"
    plans = as_root(cluster, "sh", "-c", f"{outside} -wn1 true; {outside} -wn2 {budget}")
    assert [gpu.job for gpu in Plan.decode(plans.removeprefix("budget=")).gpus] == [3]
    (cluster.work / "go").touch()
    wait_for(lambda: len(caps(output(cluster, job))) == 2)
    assert caps(output(cluster, job)) == [ONE, THREE]


@pytest.mark.parametrize(
    ("shards", "age", "requests"), [(3, 0, 0), (1, 0, 1), (3, 86400, 1)], ids=["its own", "smaller", "old"]
)
def test_the_record_of_an_earlier_job_with_the_same_id_is_not_used(cluster, shards, age, requests):
    """A controller that has lost its state gives out old ids again."""
    step = f"{SRUN} -N1 -wn2 {SHOW}"
    job = submit(cluster, f"{step}; {PAUSE}; {step}", "--gres=shard:3", "-wn[1-2]", user="root")
    left = cluster.state_dir / f"n2/recent/{job}"
    wait_for(lambda: (cluster.work / "waiting").exists() and left.exists())
    left.write_text(left.read_text().replace(":3(", f":{shards}(").replace("(3/4", f"({shards}/4"))
    os.utime(left, (time.time() - age,) * 2)

    def run():
        (cluster.work / "go").touch()
        wait_for(lambda: len(caps(output(cluster, job))) == 2)

    assert requests_of(cluster, run) == (requests, 0)
    assert caps(output(cluster, job)) == [THREE] * 2


@pytest.mark.parametrize("record", ["kept", "lost"])
def test_a_job_that_has_shrunk_keeps_its_cap_and_is_not_cancelled(cluster, record):
    """Slurm then lists, for a remaining node, the GPUs of a node that the job has given up."""
    cluster.hold("--gres=shard:4", "-wn3")  # so that the job has GPU 0 of n1 and n2, and GPU 1 of n3
    take = f"sleep 600 | {SRUN} -u -N1 -n1 -wn3 --overlap {cluster.gpus.take_gpu_memory} --hold 6000"
    script = f"{take} & {PAUSE}; {SRUN} -N1 -n1 -wn3 --overlap {SHOW}; wait"
    job = submit(cluster, script, "--gres=shard:2", "-wn[1-3]", user="root")
    wait_for(lambda: "took 6000" in output(cluster, job) and (cluster.work / "waiting").exists())
    as_root(cluster, "scontrol", "update", f"JobId={job}", "NodeList=n1,n3")
    if record == "lost":
        (cluster.state_dir / f"n3/jobs/{job}/record").unlink()
    (cluster.work / "go").touch()
    assert wait_for(lambda: caps(output(cluster, job))) == [TWO]

    service = Watch(cluster, "--node=n3", "--cancel-after=0.1")
    metrics = service.after_polls(4)
    assert service.stop() == 0
    budgets = {
        key[1]: size for key, size in metrics.items() if key[0] == "job_budget_bytes" and key[2] == job
    }
    assert budgets == ({"1": 8192 * MIB} if record == "kept" else {})
    assert "event=overrun" not in service.log
    assert as_root(cluster, "squeue", "-h", "-j", job, "-o%t") == "R"


def test_watch_and_status_never_load_the_queue_nor_ask_about_a_job_that_has_a_record(cluster):
    job = cluster.hold("--gres=shard:1", "-wn1")
    wait_for((cluster.state_dir / f"n1/jobs/{job}/record").exists)
    for command in ("status", "watch --once"):

        def run(command=command):
            assert job in as_root(cluster, cluster.installation.command, *command.split(), "--node=n1")

        assert requests_of(cluster, run) == (1, 0)  # which shows whether the controller is up


def test_a_record_follows_a_change_of_private_data(start_cluster):
    site = start_cluster()
    conf, marker = site.etc / "slurm.conf", site.state_dir / "n1/public"
    public = conf.read_text()
    for text, is_public in ((public, True), (public + "PrivateData=jobs\n", False), (public, True)):
        conf.write_text(text)
        wait_for(lambda expected=is_public: marker.exists() == expected)
        record = site.state_dir / f"n1/jobs/{site.hold('--gres=shard:1')}/record"
        wait_for(record.exists)
        assert bool(record.stat().st_mode & stat.S_IROTH) == is_public


@pytest.mark.parametrize("flawed", ["", "ClusterName=sandbox\nInclude gone.conf\n"], ids=["empty", "include"])
def test_records_are_private_while_slurm_conf_cannot_be_read_whole(start_cluster, flawed):
    site = start_cluster()
    conf, marker = site.etc / "slurm.conf", site.state_dir / "n1/public"
    whole = conf.read_text()
    wait_for(marker.exists)
    conf.write_text(flawed)
    wait_for(lambda: not marker.exists())
    conf.write_text(whole)
    wait_for(marker.exists)


def notices(cluster, *flags):
    result = cluster.run("srun", *flags, "true", user="root", stdout=subprocess.DEVNULL)
    assert result.returncode == 0, result.stderr
    return said(result.stderr)


def test_a_step_on_many_nodes_tells_each_cap_once(cluster):
    [notice] = notices(cluster, "--gres=shard:1", "-wn[1-3]")
    assert "4 GiB of GPU memory per node (1 of 4 shards" in notice
    told = notices(cluster, "--gres=shard:1", "-wn[1-4]")
    assert sorted(re.search(r"\d of \d+", notice)[0] for notice in told) == ["1 of 16", "1 of 4"]
    assert len(notices(cluster, "--gres=shard:2", "-wn[1-2]", "-n3")) == 2  # two tasks, and one


def test_like_gpus_are_named_once(start_cluster):
    if slurm_release() < (23, 11):
        pytest.skip("this Slurm gives a job shards of only one GPU of a node")
    spread = {"SelectTypeParameters": "CR_Core,MULTIPLE_SHARING_GRES_PJ"}
    cluster = start_cluster("gpu_memory=16G", layouts=LAYOUTS[:1], slurm_conf=spread)
    for _ in range(4):
        cluster.hold("--gres=shard:3", "-wn1")
    [notice] = notices(cluster, "-wn1", "-n4", "--tres-per-task=gres/shard:1", "--tres-bind=gres/shard:none")
    assert "4 GiB on each of 4 GPUs (1 of 4 shards of a 16 GiB a100)" in notice
