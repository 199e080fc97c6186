"""`shardguard watch` on a real cluster with simulated GPUs."""

import collections
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from shardguard.sandbox.supervisor import descendants
from tests.commands.running import HOSTILE, HOSTILE_SHOWN, MIB, shardguard
from tests.helpers.clusters import OTHER_USER, wait_for
from tests.site.monitor.actors import INTERVAL, Holder, parse_metrics

AT_ONCE = "--cancel-after=0.1"
ENOUGH_POLLS = 4  # under AT_ONCE, the second that sees an overrun would cancel the job


def over(metrics, job):
    """The policy under which the job is over its budget, if it is."""
    keys = [key for key, value in metrics.items() if key[0] == "job_over_budget" and value]
    return next((key[3] for key in keys if key[2] == str(job.id)), None)


def test_an_overrun_is_reported_within_two_polls_and_cancelled_after_the_grace_period(cluster, watch):
    service = watch(cluster, "--cancel-after=6")  # the checks before the cancellation must fit in it
    neighbour = Holder(cluster, 3000, "--gres=shard:1", user=OTHER_USER)
    started = time.monotonic()
    greedy = Holder(cluster, 6000, "--gres=shard:1", "-J", "greedy", keep="")

    metrics = service.after_polls(2)
    assert (over(metrics, greedy), over(metrics, neighbour)) == ("enforced", None)
    assert metrics["job_used_bytes", "0", str(greedy.id), cluster.user] == 6000 * MIB
    facts = f"job={greedy.id} user={cluster.user} name=greedy gpu=0 used=6000M budget=4096M policy=enforced"
    assert f"shardguard: event=overrun {facts}\n" in service.log

    assert service.logged("event=cancelled") == f"shardguard: event=cancelled {facts}"
    assert time.monotonic() - started > 6
    greedy.srun.wait(30)
    wait_for(lambda: greedy.state == "CANCELLED")
    assert (
        "uses 6000 MiB of GPU 0 on n1, over its budget of 4096 MiB (1 of 4 shards); it will be cancelled"
        in greedy.told
    )
    assert neighbour.state == "RUNNING" and "budget" not in neighbour.told
    metrics = service.after_polls(2)
    assert (metrics["overruns_total",], metrics["cancelled_jobs_total",]) == (1, 1)


def test_unless_asked_it_cancels_nothing_and_tells_the_owner_once(cluster, watch):
    service = watch(cluster)
    job = Holder(cluster, 6000, "--gres=shard:1")
    wait_for(lambda: "over its budget" in job.told)
    service.after_polls(ENOUGH_POLLS)
    assert (job.state, job.told.count("over its budget"), service.log.count("event=overrun")) == (
        "RUNNING",
        1,
        1,
    )
    assert "cancelled" not in job.told
    job.release()
    service.logged(f"event=ended job={job.id} gpu=0")
    wait_for(lambda: not any(key[0].startswith("job_") for key in service.metrics() if "total" not in key[0]))


def test_a_job_that_is_over_by_no_more_than_a_large_context_is_told_but_not_cancelled(cluster, watch):
    service = watch(cluster, AT_ONCE)
    slightly, far = (Holder(cluster, mib, "--gres=shard:1") for mib in (4096 + 256, 4096 + 258))
    wait_for(lambda: far.state == "CANCELLED")
    assert over(service.after_polls(ENOUGH_POLLS), slightly) == "enforced"
    assert slightly.state == "RUNNING"
    assert wait_for(lambda: "over its budget" in slightly.told) and "cancelled" not in slightly.told


def test_a_batch_jobs_owner_is_told_in_its_output(cluster, gpus, watch):
    watch(cluster, "--cancel-after=1")
    output = cluster.work / "told.out"
    cluster.run("sbatch", "--gres=shard:1", "-o", output, "--wrap", "echo pid $$; exec sleep 600")
    pid = wait_for(lambda: output.exists() and output.read_text().partition("pid ")[2].strip())
    with gpus.pretend(int(pid), 5000):
        cluster.wait_until_empty()
    assert "uses 5000 MiB of GPU 0 on n1, over its budget" in output.read_text()


def test_only_the_element_of_an_array_that_overruns_is_cancelled(cluster, gpus, watch):
    watch(cluster, AT_ONCE)
    script = "echo $$ > element-$SLURM_JOB_ID; exec sleep 600"
    array = cluster.run(
        "sbatch", "--parsable", "--array=0-1", "--gres=shard:1", "--wrap", script
    ).stdout.strip()
    last = cluster.work / f"element-{array}"  # whose own id is also the whole array's
    with gpus.pretend(int(wait_for(lambda: last.exists() and last.read_text())), 5000):
        wait_for(lambda: cluster.run("squeue", "-h", "-o", "%i %T").stdout == f"{array}_0 RUNNING\n")


@pytest.mark.parametrize(
    ("settings", "flags", "policy", "is_told"),
    [
        ("", ["--shardguard=off"], "opted_out", False),
        ("exempt_users={user}", [], "exempt_user", False),
        ("exempt_accounts=physics", ["--account=physics"], "exempt_account", False),
        ("mode=report", [], "report_mode", True),
        ("partitions=gpu", ["--partition=other"], "other_partition", False),
    ],
)
def test_a_job_that_the_policy_does_not_cap_is_reported_but_never_cancelled(
    cluster, watch, settings, flags, policy, is_told
):
    cluster.configure(settings.format(user=cluster.user))
    events = cluster.work / f"events-{policy}"
    service = watch(cluster, AT_ONCE, f"--on-event=cat >> {events}")
    job = Holder(cluster, 6000, "--gres=shard:1", *flags)
    assert over(service.after_polls(ENOUGH_POLLS), job) == policy
    assert f"policy={policy}" in service.log and job.state == "RUNNING"
    if is_told:  # by srun and by the service's other thread, each in its own time
        wait_for(lambda: "over its budget" in job.told and events.exists())
    assert ("the site does not enforce that yet" in job.told) == is_told
    assert ("over its budget" in job.told, events.exists()) == (is_told, is_told)


def test_a_job_with_every_shard_is_never_cancelled(cluster, watch):
    cluster.configure("gpu_memory=8G")
    service = watch(cluster, AT_ONCE)
    job = Holder(cluster, 10000, "--gres=shard:4")
    assert (over(service.after_polls(ENOUGH_POLLS), job), job.state) == ("whole_gpu", "RUNNING")


@pytest.mark.parametrize(
    ("settings", "flags", "keep"),
    [
        ("allow_off=no", ["--shardguard=off"], ""),
        ("", [], "SHARDGUARD=off SLURM_SPANK__SLURM_SPANK_OPTION_shardguard_shardguard=off"),
        ("", ["--shardguard=procs=1"], ""),
    ],
    ids=["where the site allows none", "made up by the process", "another option"],
)
def test_an_opt_out_that_is_not_valid_does_not_save_a_job(cluster, watch, settings, flags, keep):
    cluster.configure(settings)
    service = watch(cluster, AT_ONCE)
    job = Holder(cluster, 6000, "--gres=shard:1", *flags, keep=keep)
    service.logged(f"event=cancelled job={job.id} ")


def test_an_opt_out_whose_record_is_lost_is_not_cancelled(cluster, watch):
    job = Holder(cluster, 6000, "--gres=shard:1", "--shardguard=off")
    lost = cluster.state_dir / "lost"  # the agent's reader writes into the folder for as long as it is there
    shutil.rmtree((cluster.state_dir / f"n1/jobs/{job.id}").rename(lost))
    service = watch(cluster, AT_ONCE)
    assert over(service.after_polls(ENOUGH_POLLS), job) == "unknown"
    assert job.state == "RUNNING"


def test_a_record_that_cannot_be_read_may_be_an_opt_out(cluster, watch):
    job = Holder(cluster, 6000, "--gres=shard:1", "--shardguard=off")
    (cluster.state_dir / f"n1/jobs/{job.id}/0.option").write_text("")
    assert (over(watch(cluster, AT_ONCE).after_polls(ENOUGH_POLLS), job), job.state) == ("unknown", "RUNNING")


@pytest.mark.parametrize("fault", ["use_unknown", "lost", "init", "hang"])
def test_no_job_is_cancelled_on_an_unknown_reading_and_the_service_recovers(cluster, gpus, watch, fault):
    job = Holder(cluster, 6000, "--gres=shard:1")
    gpus.set_nvml_faults(fault)
    service = watch(cluster, AT_ONCE, *["--timeout=3"] * (fault == "hang"))
    metrics = service.after_polls(2)
    assert job.state == "RUNNING" and not any(
        key[0] in ("job_used_bytes", "job_over_budget") for key in metrics
    )
    assert (metrics["gpu_monitored", "0"], metrics["source_up", "nvml"]) == (
        0,
        fault in ("use_unknown", "lost"),
    )
    assert len(descendants(service.process.pid)) <= 1 and service.log.count("source=nvml") <= 1
    gpus.set_nvml_faults()
    service.logged(f"event=cancelled job={job.id} ")


def test_nvml_is_not_open_in_the_service_itself(cluster, watch):
    service = watch(cluster)
    assert service.after_polls(1)["source_up", "nvml"] == 1
    assert "libnvidia-ml" not in Path(f"/proc/{service.process.pid}/maps").read_text()


def test_it_follows_the_plugstack_line_and_cancels_nothing_while_that_is_broken(cluster, watch):
    service = watch(cluster, AT_ONCE)
    cluster.configure("mode=reprot")
    assert "bad setting mode='reprot'" in service.logged("event=down source=settings")
    job = Holder(cluster, 6000, "--gres=shard:1")
    assert service.after_polls(ENOUGH_POLLS)["source_up", "settings"] == 0 and job.state == "RUNNING"
    cluster.configure("")
    service.logged(f"event=cancelled job={job.id} ")


def test_it_outlives_a_restart_of_the_controller(start_cluster, gpus, watch):
    cluster = start_cluster(gpus=gpus)
    job = Holder(cluster, 100, "--gres=shard:1")
    service = watch(cluster, AT_ONCE, "--timeout=3")
    cluster.stop_daemon("slurmctld")
    service.logged("event=down source=controller")
    child = int(Path(f"/proc/{job.pid}/stat").read_text().split()[3])  # its slurmstepd is the job's too
    with gpus.pretend(child, 6000):
        service.logged(f"event=overrun job={job.id} ")
        assert service.after_polls(1)["source_up", "controller"] == 0 and "cancelled" not in service.log
        cluster.start_daemon("slurmctld")
        service.logged(f"event=cancelled job={job.id} ")


def test_processes_that_vanish_in_the_middle_of_a_poll_do_no_harm(cluster, gpus, watch):
    service = watch(cluster, AT_ONCE)
    deadline = time.monotonic() + 6 * INTERVAL
    while time.monotonic() < deadline:
        process = subprocess.Popen(["sleep", "0.005"])
        with gpus.pretend(process.pid, 1):
            process.wait()
    metrics = service.after_polls(1)
    assert "event=down" not in service.log and metrics["gpu_monitored", "0"] == 1


def test_a_jobs_name_stays_plain_text_in_the_log_and_the_metrics(cluster, watch):
    service = watch(cluster)
    job = Holder(cluster, 6000, "--gres=shard:1", "-J", HOSTILE + " policy=exempt")
    words = service.logged("event=overrun").split(" ")
    assert [
        word.partition("=")[0] for word in words[1:]
    ] == "event job user name gpu used budget policy".split()
    assert all(line.isprintable() and line.startswith("shardguard: ") for line in service.log.splitlines())
    name = HOSTILE_SHOWN + " policy=exempt"
    assert ("job_info", "", str(job.id), name, "gpu", cluster.user) in service.after_polls(1)


def test_the_metrics_count_the_jobs_that_ran_into_their_caps_while_it_was_not_running(cluster, gpus):
    def ends():
        metrics = parse_metrics(shardguard(cluster, "watch", "--once").stdout)
        return collections.Counter(
            {key[1]: value for key, value in metrics.items() if key[0] == "job_ends_total"}
        )

    before = ends()
    for mib in (6000, 6000, 6000, 1000):
        cluster.run("srun", "--gres=shard:1", gpus.take_gpu_memory, str(mib))
    wait_for(lambda: ends() - before == {"at_cap": 3, "within_budget": 1})


def test_it_listens_on_loopback_alone(cluster, watch):
    port = watch(cluster).port
    tables = "".join(path.read_text() for path in Path("/proc/net").glob("tcp*"))
    sockets = [line.split() for line in tables.splitlines()]
    assert [s[1] for s in sockets if s[3] == "0A" and s[1].endswith(f":{port:04X}")] == [
        f"0100007F:{port:04X}"
    ]
    second = shardguard(cluster, "watch", f"--listen={port}")
    assert (second.returncode, f"cannot listen on 127.0.0.1:{port}" in second.stderr) == (3, True)


def test_a_textfile_is_written_for_all_to_read(cluster):
    job = Holder(cluster, 100, "--gres=shard:2")
    path = cluster.work / "shardguard.prom"
    assert shardguard(cluster, "watch", "--once", "--textfile", path, umask=0o077).returncode == 0
    metrics = parse_metrics(path.read_text())
    assert metrics["job_budget_bytes", "0", str(job.id), cluster.user] == 8192 * MIB
    assert (metrics["gpu_allocated_shards", "0"], path.stat().st_mode & 0o777) == (2, 0o644)
    assert parse_metrics(shardguard(cluster, "watch", "--once").stdout).keys() == metrics.keys()
    assert "cannot write /missing/x.prom" in shardguard(cluster, "watch", "--textfile=/missing/x.prom").stderr


@pytest.mark.root
def test_only_root_may_ask_it_to_cancel(cluster):
    assert "--cancel-after needs root" in shardguard(cluster, "watch", "--once", AT_ONCE).stderr
