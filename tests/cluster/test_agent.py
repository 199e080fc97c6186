"""Whatever becomes of the agent, a step has its cap, and the agent comes back beside the same slurmd."""

import contextlib
import os
import shutil
import signal
import subprocess

import pytest

from shardguard.installation import Installation
from tests.cluster.shorthand import ONE, TWO, ours
from tests.cluster.test_live_node import daemons_files
from tests.cluster.test_policy_faults import replace
from tests.cluster.test_slurm_faults import launch_while
from tests.clusters import PYTHON, TestCluster, wait_for
from tests.monitor.actors import as_sites_run_it
from tests.quick import slow

SETTINGS = "gpu_memory=16G on_error=fail"


@pytest.fixture(scope="module")
def shared_cluster(start_module_cluster):
    return start_module_cluster(embedded=False, **as_sites_run_it())


@pytest.fixture(autouse=True)
def settled(cluster, installation):
    cluster.installation = installation
    cluster.configure(SETTINGS)
    cluster.wait_for_agents()


def step(cluster, **options):
    """A capped step's environment, and where its policy process came from. Root has no rate limit."""
    before = cluster.launches()
    env = cluster.srun("--gres=shard:1", **{"user": "root", **options}).env
    assert env["SHARDGUARD_LIMIT_MB"] == "3584"
    [path] = (cluster.launches() - before).keys() - {"capped"}
    return env, path


def warm_step(cluster, **options):
    """On a busy machine a step may give up on a sound agent, so this tries until one has not."""
    return wait_for(lambda: (result := step(cluster, **options))[1] == "warm" and result[0], timeout=60)


def test_both_paths_give_the_same_environment(cluster):
    cluster.configure(f"{SETTINGS} layers=env,python,driver,view")
    warm = warm_step(cluster)
    with cluster.agent_stopped():
        embedded, path = step(cluster)
    assert path == "embedded"
    for env in (warm, embedded):
        env["SHARDGUARD_LEDGER"] = env["SHARDGUARD_LEDGER"].replace(f"/{env['SLURM_JOB_ID']}/", "/")
    assert ours(warm).keys() == ours(embedded).keys()
    differing = {name for name in ours(warm) if warm[name] != embedded[name]}
    assert differing <= {"SHARDGUARD_WROTE"}  # which has a checksum of the ledger's path


@pytest.mark.parametrize(
    ("parts", "how"),
    [
        ("agent", signal.SIGKILL),
        ("warm", signal.SIGKILL),
        ("child", signal.SIGKILL),
        ("warm", signal.SIGSTOP),
        ("child", signal.SIGSTOP),
        ("agent warm child", signal.SIGSTOP),  # as if it hung: slurmd misses its heartbeat
        pytest.param("agent", signal.SIGSTOP, marks=slow),
    ],
)
def test_a_signal_costs_no_cap_and_leaves_slurmd_alone(cluster, parts, how):
    slurmd, files, before = cluster.pid("n1"), daemons_files(cluster), cluster.agent()
    struck = [before[part] for part in parts.split()]
    for pid in struck:
        os.kill(pid, how)
    step(cluster), step(cluster)  # the first may still find a waiting child
    wait_for(lambda: not set(struck) & set(cluster.processes()))
    cluster.wait_for_agents()
    warm_step(cluster)
    assert (cluster.pid("n1"), daemons_files(cluster)) == (slurmd, files)
    assert cluster.agent()


def test_it_comes_back_after_its_state_dir_is_removed(cluster):
    shutil.rmtree(cluster.state_dir, ignore_errors=True)
    assert cluster.srun("--gres=shard:1").env["SHARDGUARD_FRACTION"] == ONE
    warm_step(cluster)


@pytest.mark.parametrize("how", [pytest.param(signal.SIGKILL, marks=slow), signal.SIGBUS])
def test_a_step_whose_warm_policy_is_killed_or_crashes_embeds_its_own(start_cluster, how):
    """systemd can kill all of slurmd's cgroup. The frozen controller keeps the policy waiting until then."""
    cluster = start_cluster("gpu_memory=16G timeout=60 on_error=fail", embedded=False)
    controller = cluster.pid("slurmctld")

    def strike():
        os.kill(controller, signal.SIGSTOP)
        cluster.run("touch", "go")
        wait_for(lambda: cluster.named("shardguard-wait"))
        was_warm.append(cluster.launches()["warm"])
        for pid in cluster.running("warm-policy") * was_warm[-1]:
            with contextlib.suppress(ProcessLookupError):  # the waiting child ends with its parent
                os.kill(pid, how)
        os.kill(controller, signal.SIGCONT)

    was_warm = []
    while not any(was_warm):
        assert len(was_warm) < 10
        cluster.wait_for_agents()
        (cluster.work / "go").unlink(missing_ok=True)
        launch, seen = launch_while(cluster, strike, "--gres=shard:2")
        assert (seen, launch.wait(60)) == ([TWO], 0)


def copy_in_use(cluster, folder):
    cluster.installation = Installation(shutil.copytree(cluster.installation.prefix, folder / "copy"))
    return cluster.installation


def reworded(installed):
    """As a new release would be: its notice says `GPU MEMORY`."""
    replace(installed.policy, installed.policy.read_bytes().replace(b"GPU memory", b"GPU MEMORY"))


def notice(cluster):
    return cluster.run("srun", "--gres=shard:1", "true", user="root").stderr


def test_it_follows_a_new_prefix_and_an_upgrade_in_place_and_serves_neither_with_old_code(
    cluster, public_path
):
    copy = copy_in_use(cluster, public_path)
    cluster.configure(SETTINGS)
    assert str(copy.prefix) in step(cluster)[0]["PYTHONPATH"]
    assert str(copy.prefix) in warm_step(cluster)["PYTHONPATH"]
    assert cluster.agent()["agent"] in cluster.running(str(copy.packages))

    with cluster.agent_stopped("agent"):  # so that its warm policy stays outdated
        reworded(copy)
        assert step(cluster)[1] == "embedded"
        assert "GPU MEMORY" in notice(cluster)
    warm_step(cluster)
    assert "GPU MEMORY" in notice(cluster)


def test_it_moves_to_an_installation_only_once_that_can_run_it(cluster, installation, public_path):
    copy, before = copy_in_use(cluster, public_path), cluster.agent()["agent"]
    tried = public_path / "tried"
    program = "shardguard/node/agent.py"
    replace(copy.packages / program, f"open('{tried}', 'w'); raise KeyError".encode())
    cluster.configure(SETTINGS)
    wait_for(tried.exists)
    assert step(cluster)[1] == "embedded"
    (cluster.state_dir / "n1/inventory").unlink()
    wait_for(cluster.devices)
    assert cluster.agent()["agent"] == before and before in cluster.running(str(installation.packages))
    replace(copy.packages / program, (installation.packages / program).read_bytes())
    assert str(copy.prefix) in warm_step(cluster)["PYTHONPATH"]


@pytest.mark.root
def test_a_user_cannot_reach_it(cluster):
    connect = "import socket, sys; socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET).connect(sys.argv[1])"
    assert "PermissionError" in cluster.run(PYTHON, "-c", connect, cluster.state_dir / "n1/agent").stderr


@pytest.mark.root
def test_its_child_is_the_jobs_user_before_it_reads_the_jobs_environment_or_opens_any_file(cluster):
    log = cluster.work / "trace"

    def trace_a_step():
        cluster.wait_for_agents()
        child = cluster.agent()["child"]
        wait_for(lambda: child in cluster.running("State:\tS", "status"))  # it has rehearsed
        command = ["strace", "-f", "-s99999", "-o", log, "-p", str(child)]
        with subprocess.Popen(command, stderr=subprocess.PIPE) as strace:
            strace.stderr.readline()  # "attached"
            _, path = step(cluster, user=None, env={"MARK": "of-the-job"})
            strace.terminate()
        return path == "warm" and "of-the-job" in log.read_text() and log.read_text()

    as_root, dropped, as_user = wait_for(trace_a_step, timeout=60).partition("setresuid(")
    assert dropped and "of-the-job" in as_user
    assert [word for word in ("of-the-job", str(cluster.work), "open", "exec") if word in as_root] == []


class Detaching(TestCluster):
    def slurmd_flags(self, node):
        return ["-N", node]


@pytest.mark.parametrize("kind", [pytest.param(TestCluster, marks=slow), Detaching])
def test_it_lives_as_long_as_slurmd_which_may_have_become_a_daemon(installation, kind):
    with kind(installation, SETTINGS, embedded=False) as cluster:
        first = cluster.agent()["agent"]
        os.kill(first, signal.SIGKILL)
        wait_for(lambda: first not in cluster.processes())
        warm_step(cluster)
        wait_for(lambda: not cluster.named("slurmstepd"))
        cluster.stop_daemon("n1")
        wait_for(
            lambda: not cluster.running(str(installation.library)) and not cluster.named("shardguard-tend")
        )
