"""The monitor on a cluster as sites run it: PrivateData, and from 23.11 the rate limit and auth/slurm."""

import json
import re
import shutil
import time

import pytest

from shardguard.sandbox.cluster import public_folder
from shardguard.sandbox.config import Layout
from tests.cluster.shorthand import slurm_release
from tests.commands.running import HOSTILE, MIB, shardguard
from tests.commands.test_check import found
from tests.helpers.clusters import wait_for
from tests.helpers.simgpu import SimulatedGpus
from tests.site.monitor.actors import Holder, as_sites_run_it
from tests.site.monitor.test_watch import AT_ONCE, ENOUGH_POLLS, over

BACKWARDS = [f"Name=gpu Type={name} File=/dev/nvidia{n}" for name, n in (("a100", 1), ("t4", 0), ("v100", 2))]
LAYOUTS = [
    Layout.of([("a100", 4)] * 3),
    Layout(
        "gpu:a100:1,gpu:t4:1,gpu:v100:1,shard:a100:4,shard:t4:4,shard:v100:4",
        (*BACKWARDS, *(line.replace("Name=gpu", "Name=shard Count=4") for line in BACKWARDS)),
    ),
    Layout.of([("a100", 4), ("t4", 4), ("a100", 4)]),
    Layout.of([("a100", 4), ("a100", 4), ("t4", 4)]),
]
ON_N1 = ("--gres=shard:1", "--nodelist=n1")


@pytest.fixture(scope="module")
def gpus():
    folder = public_folder("shardguard-gpus-")
    yield SimulatedGpus(folder, memory_mib=[16384] * 3)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def shared_cluster(start_module_cluster, gpus):
    return start_module_cluster(gpus=gpus, layouts=LAYOUTS, **as_sites_run_it(PrivateData="jobs"))


def as_root(cluster, *command):
    result = cluster.run(*command, user="root")
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.mark.skipif(slurm_release() < (23, 11), reason="Slurm has auth/slurm from 23.11 on")
def test_the_cluster_has_the_rate_limit_and_slurms_own_authentication(cluster):
    shown = as_root(cluster, "scontrol", "show", "config")
    assert re.search(r"^AuthType += auth/slurm$", shown, re.M) and "= rl_enable" in shown


@pytest.mark.parametrize(("node", "gres"), [("n2", "shard:a100:1"), ("n3", "shard:t4:1")])
def test_a_job_that_slurms_index_leads_to_another_card_is_not_cancelled(cluster, watch, node, gres):
    service = watch(cluster, AT_ONCE, f"--node={node}")
    job = Holder(cluster, 1000, f"--gres={gres}", f"--nodelist={node}")
    wait_for(lambda: "of which it holds no shard" in job.told)
    assert (over(service.after_polls(ENOUGH_POLLS), job), job.state) == ("enforced", "RUNNING")
    assert "cancelled" not in job.told + service.log


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("n2", "another order than CUDA (its GPU 0 is CUDA's 1, its GPU 1 is CUDA's 0)"),
        ("n3", "another order than CUDA (its GPU 1 is CUDA's 2, its GPU 2 is CUDA's 1)"),
        ("n4", "several models, and CUDA numbers the fastest first"),
    ],
)
def test_check_names_why_a_job_can_land_on_another_card_and_the_remedy(cluster, node, cause):
    warnings = found(cluster, "warning", f"--node={node}", user="root")
    assert cause in warnings and "set ConstrainDevices=yes" in warnings


@pytest.mark.root
def test_check_is_silent_on_the_order_where_it_is_right_or_does_not_matter(cluster, public_path):
    assert found(cluster, "warning", "--node=n1", user="root") == ""
    assert found(cluster, "warning", "--node=n4", user="root", env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}) == ""
    etc = shutil.copytree(cluster.etc, public_path / "etc")
    options = {"user": "root", "env": {"SLURM_CONF": f"{etc}/slurm.conf"}}
    (etc / "cgroup.conf").write_text("ConstrainDevices=yes\n")
    assert "another order" in found(cluster, "warning", "--node=n2", **options)
    (etc / "slurm.conf").write_text((etc / "slurm.conf").read_text().replace("task/none", "task/cgroup"))
    assert found(cluster, "warning", "--node=n2", **options) == ""


def test_check_names_an_empty_slurm_conf(cluster, public_path):
    (public_path / "slurm.conf").touch()
    env = {"SLURM_CONF": str(public_path / "slurm.conf")}
    assert found(cluster, "fault", env=env).startswith(f"{public_path}/slurm.conf has no settings")


def test_a_suspended_job_is_left_alone_and_warned_anew_when_it_resumes(cluster, watch):
    job = Holder(cluster, 6000, *ON_N1)
    wait_for(lambda: "over its budget" in job.told)  # by the agent
    as_root(cluster, "scontrol", "suspend", str(job.id))
    service = watch(cluster, AT_ONCE, "--node=n1")
    assert (over(service.after_polls(ENOUGH_POLLS), job), job.state) == ("enforced", "SUSPENDED")
    assert job.told.count("budget") == 1
    as_root(cluster, "scontrol", "resume", str(job.id))
    wait_for(lambda: "cancelling" in job.told)
    assert job.told.index("it will be cancelled") < job.told.index("cancelling")
    assert f"\n  process {job.pid} (python3) holds 6000 MiB of GPU 0" in job.told


def test_a_job_that_is_suspended_after_its_warning_outlasts_the_grace_period(cluster, watch):
    job = Holder(cluster, 6000, *ON_N1)
    service = watch(cluster, "--cancel-after=6", "--node=n1")
    wait_for(lambda: "it will be cancelled" in job.told)
    as_root(cluster, "scontrol", "suspend", str(job.id))
    time.sleep(6)
    service.after_polls(2)
    assert job.state == "SUSPENDED"
    as_root(cluster, "scontrol", "resume", str(job.id))
    wait_for(lambda: "cancelling" in job.told)
    assert job.told.count("it will be cancelled") == 2


def test_a_requeued_job_gets_a_warning_of_its_own(cluster, gpus, watch):
    service = watch(cluster, "--cancel-after=6", "--node=n1")
    output = cluster.work / "requeued.out"
    script = "echo run$SLURM_RESTART_COUNT $$; exec sleep 600"
    submit = ["sbatch", "--parsable", *ON_N1, "--open-mode=append", "-o", output, "--wrap", script]
    job = cluster.run(*submit).stdout.strip()

    def pid_of(run):
        return int(wait_for(lambda: output.exists() and re.search(rf"{run} (\d+)\n", output.read_text()))[1])

    with gpus.pretend(pid_of("run"), 5000):
        wait_for(lambda: "it will be cancelled" in output.read_text())
        as_root(cluster, "scontrol", "requeue", job)
    wait_for(lambda: as_root(cluster, "squeue", "-h", "-j", job, "-o", "%T") == "PENDING")
    # slurmd refuses a credential from the second in which it revoked the first run's.
    as_root(cluster, "scontrol", "update", f"JobId={job}", "StartTime=now+2")
    with gpus.pretend(pid := pid_of("run1"), 5000):
        service.logged(f"event=cancelled job={job} ")
    warning = output.read_text().partition("run1")[2].partition("cancelling")[0]
    assert "it will be cancelled" in warning and f"process {pid} (sleep)" in warning


def test_under_private_data_the_metrics_name_no_user_job_or_account_unless_the_site_asks(cluster, watch):
    job = Holder(cluster, 6000, *ON_N1, "-J", "secret-name", "--account=secret-account")
    service, asked = watch(cluster, "--node=n1"), watch(cluster, "--node=n1", "--publish-names")
    assert service.metrics()["job_used_bytes", "0", str(job.id), ""] == 6000 * MIB
    assert ("job_info", "secret-account", str(job.id), "secret-name", "gpu", cluster.user) in asked.metrics()
    textfile = cluster.work / "private.prom"
    shardguard(cluster, "watch", "--once", "--node=n1", "--textfile", textfile, user="root")
    for text in (service.scrape(), textfile.read_text()):
        assert "shardguard_job_info{" in text and "secret" not in text and cluster.user not in text


def test_the_metrics_follow_a_change_of_private_data(cluster, watch):
    Holder(cluster, 100, *ON_N1, "-J", "secret-name")
    service = watch(cluster, "--node=n1")
    for value, is_shown in (("usage", True), ("usage,Jobs", False), ("", True), ("jobs", False)):
        cluster.slurm_conf["PrivateData"] = value
        cluster.write_slurm_conf()
        service.after_polls(2)
        assert ("secret-name" in service.scrape()) == is_shown


def admin_comment(cluster, job):
    return as_root(cluster, "squeue", "-h", "--states=all", "-j", str(job.id), "-O", "admin_comment:300")


def test_the_sites_command_gets_the_warning_and_the_cancellation_and_the_reason_is_kept(cluster, watch):
    events = cluster.work / "events"
    watch(cluster, AT_ONCE, "--node=n1", "--admin-comment", f"--on-event=cat >> {events}")
    job = Holder(cluster, 6000, *ON_N1, "-J", HOSTILE)
    wait_for(lambda: events.exists() and events.read_text().count("\n") == 2)
    warning, cancelled = map(json.loads, events.read_text().splitlines())
    assert (warning["event"], cancelled["event"], warning["cancel_after"]) == ("warning", "cancelled", 0.1)
    assert [cancelled[key] for key in ("job", "user", "name", "node")] == [
        job.id,
        cluster.user,
        HOSTILE,
        "n1",
    ]
    assert warning["gpus"] == [
        {"index": 0, "used_bytes": 6000 * MIB, "budget_bytes": 4096 * MIB, "over": True}
    ]
    assert warning["processes"] == [
        {"pid": job.pid, "name": "python3", "gpu": 0, "used_bytes": 6000 * MIB, "login": False}
    ]
    wait_for(lambda: warning["message"] in job.told)
    assert admin_comment(cluster, job).startswith(
        f"shardguard: cancelled after 0.1 s: job {job.id} uses 6000"
    )


def test_a_command_that_hangs_stalls_no_poll_and_the_admin_comment_is_left_alone(cluster, watch):
    service = watch(cluster, AT_ONCE, "--node=n1", "--on-event=sleep 600", "--timeout=600")
    job = Holder(cluster, 6000, *ON_N1)
    service.logged(f"event=cancelled job={job.id} ")
    service.after_polls(2)
    assert admin_comment(cluster, job) in ("", "(null)")


def test_one_poll_waits_for_its_command_and_logs_its_failure(cluster):
    job = Holder(cluster, 6000, *ON_N1)
    command = "--on-event=sleep 0.3; echo no route to the relay >&2; exit 7"
    result = shardguard(cluster, "watch", "--once", "--node=n1", command, user="root")
    failure = "error: the --on-event command ended with 7: 'no route to the relay'"
    assert (result.returncode, f"event=failed job={job.id} {failure}\n" in result.stderr) == (0, True)


def test_flags_that_could_do_nothing_are_refused(cluster):
    assert "needs --cancel-after" in shardguard(cluster, "watch", "--once", "--admin-comment").stderr
    assert "expected a command" in shardguard(cluster, "watch", "--once", "--on-event=").stderr
