"""`shardguard status` on a real cluster with simulated GPUs."""

import json
import os
import pty
import select
import signal

import pytest

from shardguard.sandbox.config import Layout
from tests.commands.running import HOSTILE, HOSTILE_SHOWN, MIB, report, rows, shardguard
from tests.helpers.clusters import OTHER_USER, wait_for
from tests.helpers.simgpu import SimulatedGpus
from tests.site.monitor.actors import Holder


def status(cluster, *arguments, **options):
    return report(cluster, "status", *arguments, user="root", **options)


def uses(found):
    """(GPU, job): (MiB used, MiB of budget, over, policy)."""
    return {
        (gpu["index"], job["id"]): (
            job["used_bytes"] and job["used_bytes"] // MIB,
            job["budget_bytes"] and job["budget_bytes"] // MIB,
            job["over"],
            job["policy"],
        )
        for gpu in found["gpus"]
        for job in gpu["jobs"]
    }


@pytest.mark.root
def test_two_users_jobs_on_one_gpu_are_each_given_their_own_memory(cluster):
    modest = Holder(cluster, 3000, "--gres=shard:2", "-J", "modest")
    greedy = Holder(cluster, 5000, "--gres=shard:1", "-J", "greedy", user=OTHER_USER)

    found = status(cluster)
    assert uses(found) == {
        (0, modest.id): (3000, 8192, False, "enforced"),
        (0, greedy.id): (5000, 4096, True, "enforced"),
    }
    assert [(job["user"], job["pids"]) for job in found["gpus"][0]["jobs"]] == [
        (cluster.user, [modest.pid]),
        (OTHER_USER, [greedy.pid]),
    ]
    assert rows(shardguard(cluster, "status").stdout)[1:5] == [
        "0 a100 all 3/4 8000 MiB 16384 MiB █████░░░░░ 48%",
        f"{modest.id} nobody modest 2 3000 MiB 8192 MiB ████░░░░░░ 36%",
        f"{greedy.id} daemon greedy 1 5000 MiB 4096 MiB ██████████ 122% OVER",
        "1 a100 all 0/4 0 MiB 16384 MiB ░░░░░░░░░░ 0%",
    ]


def test_a_process_that_claims_another_job_is_still_counted_for_its_own(cluster):
    other = Holder(cluster, 100, "--gres=shard:1")
    claims = f'SLURM_JOB_ID={other.id} bash -c \'exec -a "slurmstepd: [{other.id}.0]" "$@"\' -'
    own = Holder(cluster, 200, "--gres=shard:1", keep=claims)
    assert {job: use[0] for (_, job), use in uses(status(cluster)).items()} == {other.id: 100, own.id: 200}


def test_a_job_is_over_only_above_its_budget_and_the_tolerance(cluster):
    exact, above = (Holder(cluster, mib, "--gres=shard:1") for mib in (4096, 4098))
    assert [uses(status(cluster))[0, job.id][2] for job in (exact, above)] == [False, True]
    assert uses(status(cluster, "--tolerance=2M"))[0, above.id][2] is False


def test_memory_on_a_gpu_that_the_job_does_not_hold_is_over_a_budget_of_nothing(cluster):
    job = Holder(cluster, 100, "--gres=shard:1", keep="CUDA_VISIBLE_DEVICES=1")
    assert uses(status(cluster)) == {
        (0, job.id): (0, 4096, False, "enforced"),
        (1, job.id): (100, 0, True, "enforced"),
    }


def test_a_job_with_a_whole_gpu_has_no_budget(cluster):
    job = Holder(cluster, 16000, "--gres=gpu:1")
    assert list(uses(status(cluster)).items()) in (
        [((n, job.id), (16000, None, None, "no_shards"))] for n in (0, 1)
    )


def test_a_process_on_several_of_nvmls_lists_counts_once_and_one_of_no_job_stands_apart(cluster, gpus):
    job = Holder(cluster, 100, "--gres=shard:1")
    gone = 4194303
    with (
        gpus.pretend(os.getpid(), 300, lists=["compute", "graphics", "mps"]),
        gpus.pretend(gone, 50, lists=["mps"]),
    ):
        gpu = status(cluster)["gpus"][0]
    assert gpu["unattributed"] == [
        {"pid": os.getpid(), "used_bytes": 300 * MIB},
        {"pid": gone, "used_bytes": 50 * MIB},
    ]
    assert (gpu["used_bytes"], gpu["jobs"][0]["pids"]) == (450 * MIB, [job.pid])


def test_the_work_is_one_job_query_and_one_pass_of_nvml_whatever_the_number_of_jobs(cluster, gpus):
    def cost():
        with cluster.agent_stopped("agent"):
            cluster.kill_reader()  # whose calls would count too
            return cost_alone()

    def cost_alone():
        cluster.run("sdiag", "--reset", user="root")
        before = gpus.nvml_calls
        status(cluster)
        requests = [line.split() for line in cluster.run("sdiag").stdout.replace(":", ": ").split("\n")]
        queries = [
            words[words.index("count:") + 1] for words in requests if "REQUEST_JOB_INFO" in "".join(words[:1])
        ]
        return gpus.nvml_calls - before, [count for count in queries if count != "0"]

    Holder(cluster, 10, "--gres=shard:1")
    with_one = cost()
    for _ in range(3):
        Holder(cluster, 10, "--gres=shard:1")
    assert cost() == with_one and with_one[1] == ["1"]


@pytest.mark.parametrize(
    ("fault", "exit_code", "says"),
    [
        ("hang", 3, "NVML did not answer within 2 s"),
        ("init", 3, "NVML cannot start"),
        ("lost", 0, "NVML does not list it"),
        ("use_unknown", 0, "? 4096 MiB"),
    ],
)
def test_what_nvml_does_not_tell_is_unknown_and_the_budgets_are_still_shown(
    cluster, gpus, fault, exit_code, says
):
    job = Holder(cluster, 5000, "--gres=shard:1")
    gpus.set_nvml_faults(fault, gpu=0)
    limit = ["--timeout=2"] * (fault == "hang")
    assert uses(status(cluster, *limit, status=exit_code)) == {(0, job.id): (None, 4096, None, "enforced")}
    assert says in " ".join(shardguard(cluster, "status", *limit).stdout.split())


def test_a_frozen_controller_costs_the_timeout_and_the_gpus_are_still_shown(cluster):
    Holder(cluster, 100, "--gres=shard:1")
    os.kill(cluster.pid("slurmctld"), signal.SIGSTOP)
    try:
        found = status(cluster, "--timeout=2", status=3)
    finally:
        os.kill(cluster.pid("slurmctld"), signal.SIGCONT)
    assert found["problems"] == {"controller": "the controller did not answer within 2 s"}
    assert found["gpus"][0]["used_bytes"] == 100 * MIB


def test_a_jobs_name_stays_plain_text(cluster):
    name = HOSTILE[:5] + HOSTILE[-16:]
    Holder(cluster, 100, "--gres=shard:1", "-J", name)
    assert status(cluster)["gpus"][0]["jobs"][0]["name"] == name
    assert HOSTILE_SHOWN[:5] + HOSTILE_SHOWN[-23:] in shardguard(cluster, "status").stdout


def test_watching_follows_a_job_as_lines_of_json(cluster):
    follower = cluster.popen(cluster.installation.command, "status", "--watch=0.1", "--json")
    assert uses(json.loads(follower.stdout.readline())) == {}
    job = Holder(cluster, 100, "--gres=shard:1")
    wait_for(lambda: uses(json.loads(follower.stdout.readline())).get((0, job.id), [0])[0] == 100)
    follower.stdout.close()
    assert (follower.wait(30), follower.stderr.read()) == (128 + signal.SIGPIPE, "")


def test_watching_on_a_terminal_draws_the_table_until_it_is_interrupted(cluster):
    Holder(cluster, 5000, "--gres=shard:1")
    ours, theirs = pty.openpty()
    # Tests that a shell has started in the background pass on an ignored SIGINT.
    command = ["env", "--default-signal=INT", cluster.installation.command, "status", "--watch=0.1"]
    follower = cluster.popen(*command, stdout=theirs, env={"TERM": "xterm", "COLUMNS": "100"})
    drawn = b""
    while drawn.count(b"OVER") < 2:
        assert select.select([ours], [], [], 30)[0]
        drawn += os.read(ours, 65536)
    follower.send_signal(signal.SIGINT)
    wait_for(
        lambda: (
            (select.select([ours], [], [], 0)[0] and not os.read(ours, 65536)) or follower.poll() is not None
        )
    )
    assert follower.returncode == 0 and b"\x1b[?1049h" in drawn
    os.close(ours)
    os.close(theirs)


def test_uneven_gpus_are_joined_by_device_file_and_mig_is_left_unknown(start_cluster, public_path):
    gpus = SimulatedGpus(public_path, memory_mib=[8192, 40960, 16384], mig=[2])
    cluster = start_cluster(gpus=gpus, layouts=[Layout.of([("t4", 2), ("a100", 8), ("h100", 4)])])
    job = Holder(cluster, 100, "--gres=shard:a100:3")
    found = status(cluster)
    by_type = {gpu["type"]: gpu for gpu in found["gpus"]}
    assert (by_type["a100"]["uuid"], by_type["h100"]["problem"]) == (
        gpus.uuids[1],
        "MIG is on, but gres.conf names the whole card; use AutoDetect=nvml or MultipleFiles=",
    )
    assert uses(found) == {(by_type["a100"]["index"], job.id): (100, 15360, False, "enforced")}


def test_before_slurmd_has_restarted_with_the_plugin_it_shows_use_but_no_budget(start_cluster, gpus):
    cluster = start_cluster(gpus=gpus, plugin=False)
    cluster.configure("")
    job = Holder(cluster, 100, "--gres=shard:1")
    found = status(cluster, "--node=n1", status=3)
    (use,) = found["gpus"][0]["jobs"]
    assert (use["id"], use["used_bytes"], use["budget_bytes"], use["over"]) == (job.id, 100 * MIB, None, None)
    assert "has no inventory" in found["problems"]["inventory"]
    assert "cannot tell which of Slurm's nodes this is" in status(cluster, status=3)["error"]
