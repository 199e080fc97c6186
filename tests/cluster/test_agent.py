"""Whatever becomes of the agent, a step has its cap, and the agent comes back beside the same slurmd."""

import contextlib
import os
import re
import shutil
import signal
import subprocess

import pytest

from shardguard.installation import Installation
from shardguard.inventory import inventory
from tests.cluster.shorthand import ONE, TWO, ours
from tests.cluster.test_live_node import daemons_files
from tests.cluster.test_policy_faults import replace
from tests.cluster.test_slurm_faults import launch_while
from tests.helpers.clusters import PYTHON, TestCluster, wait_for
from tests.helpers.quick import slow
from tests.site.monitor.actors import as_sites_run_it

SETTINGS = "gpu_memory=16G on_error=fail"
SUPERVISOR, AGENT = "shardguard/agent/supervisor.py", "shardguard/agent/agent.py"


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
    """On a busy machine a step may give up on a sound agent, so it has a few tries."""
    for _ in range(4):
        cluster.wait_for_agents()
        env, path = step(cluster, **options)
        if path == "warm":
            return env
    pytest.fail("the agent took none of four steps")


def test_it_takes_most_steps(cluster):
    """A slow agent would take few, and every cap would still be right."""
    paths = [step(cluster)[1] for _ in range(12)]
    assert paths.count("warm") >= 9, paths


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
        ("agent warm child", signal.SIGSTOP),  # as if it hung: the supervisor misses its heartbeat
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


def test_a_warm_policy_that_was_too_slow_for_one_step_stays(cluster):
    before, socket = cluster.agent(), cluster.state_dir / "n1/agent"
    with cluster.agent_stopped():
        assert step(cluster)[1] == "embedded"
        assert socket.exists()
    (cluster.state_dir / "n1/inventory").unlink()
    wait_for(cluster.devices)  # the agent has looked again
    warm_step(cluster)
    assert cluster.agent()["warm"] == before["warm"]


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


@pytest.mark.root
def test_a_warm_policy_whose_child_crashes_as_root_is_replaced(cluster):
    """That step gets no ledger. After a library was replaced over NFS, neither would any later one."""
    log = cluster.work / "crash-trace"
    log.touch()

    def crash_a_step():
        cluster.wait_for_agents()
        parts = cluster.agent()
        command = ["strace", "-o", log, "-einject=mkdirat:signal=SIGBUS", "-p", str(parts["child"])]
        with subprocess.Popen(command, stderr=subprocess.PIPE) as strace:
            strace.stderr.readline()  # "attached"
            cluster.run("srun", "--gres=shard:1", "true", user="root")
            strace.terminate()
        return "SIGBUS" in log.read_text() and parts["warm"]  # an earlier step's end may have taken the child

    crashed = wait_for(crash_a_step, timeout=60)
    wait_for(lambda: crashed not in cluster.processes())
    warm_step(cluster)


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
    replace(copy.packages / AGENT, f"open('{tried}', 'w'); raise KeyError".encode())
    cluster.configure(SETTINGS)
    wait_for(tried.exists)
    assert step(cluster)[1] == "embedded"
    (cluster.state_dir / "n1/inventory").unlink()
    wait_for(cluster.devices)
    assert cluster.agent()["agent"] == before and before in cluster.running(str(installation.packages))
    replace(copy.packages / AGENT, (installation.packages / AGENT).read_bytes())
    assert str(copy.prefix) in warm_step(cluster)["PYTHONPATH"]


@pytest.mark.root
def test_a_user_cannot_reach_it(cluster):
    connect = "import socket, sys; socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET).connect(sys.argv[1])"
    assert "PermissionError" in cluster.run(PYTHON, "-c", connect, cluster.state_dir / "n1/agent").stderr


@pytest.mark.root
def test_its_child_is_the_jobs_user_before_it_reads_the_jobs_environment_or_files(cluster):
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
    policy = [line for line in as_root.splitlines() if line.split()[0] == as_root.split()[0]]  # not its child
    # The controller's answer to that child has the job's folder, and can come this early.
    seen = "\n".join(line for line in as_root.splitlines() if line in policy or "recvfrom" not in line)
    assert [word for word in ("of-the-job", str(cluster.work), "exec") if word in seen] == []
    opened = re.findall(r'open\w*\(.*?"(.*?)"', "\n".join(policy))
    allowed = ("jobs/", "recent/", "/proc/self/stat")  # from 3.12 on, Python's fork counts its threads there
    assert opened and [path for path in opened if not path.startswith(allowed)] == []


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
        wait_for(lambda: not cluster.running(str(installation.library)))


def test_slurmd_has_no_thread_of_ours(start_cluster):
    """An idle slurmd's threads come and go, so this waits for as few as it has without the plugin."""
    control, cluster = start_cluster(plugin=False), start_cluster()

    def threads(each):
        return len(os.listdir(f"/proc/{each.pid('n1')}/task"))

    fewest = min(threads(control) for _ in range(20) if control.run("sinfo"))
    wait_for(lambda: threads(cluster) <= fewest)


def test_without_its_supervisor_steps_embed_the_interpreter_and_the_health_check_says_so(start_cluster):
    cluster = start_cluster(SETTINGS, embedded=False)
    health = (cluster.installation.command, "check", "--health")
    assert cluster.run(*health, user="root").stdout == ""
    slurmd, files = cluster.pid("n1"), daemons_files(cluster)
    os.kill(cluster.the_one_named("shardguard-tend"), signal.SIGKILL)
    wait_for(lambda: not cluster.running(str(cluster.installation.library)))
    assert step(cluster)[1] == "embedded"
    result = cluster.run(*health, user="root")
    assert (result.returncode, result.stdout.count("\n")) == (0, 1)
    assert "its supervisor is not running; restart slurmd" in result.stdout
    assert (cluster.pid("n1"), daemons_files(cluster)) == (slurmd, files)


def test_each_failure_is_logged(start_cluster, installation, public_path):
    copy, log = Installation(shutil.copytree(installation.prefix, public_path / "copy")), public_path / "log"
    log.touch()
    to_file = f"\nimport syslog\nsyslog.syslog = lambda _, line: print(line, file=open('{log}', 'a'))\n"
    supervisor, agent = (copy.packages / path for path in (SUPERVISOR, AGENT))
    for program in (supervisor, agent):
        program.write_text(program.read_text().replace("\nimport syslog\n", to_file))
    cluster, sound = start_cluster(SETTINGS, installation=copy, embedded=False), agent.read_bytes()

    replace(agent, b"raise KeyError('broken')")
    os.kill(cluster.agent()["agent"], signal.SIGKILL)
    wait_for(lambda: "KeyError: 'broken'" in log.read_text())
    assert "the agent has stopped, and starts again in 1 s: it got signal 9\n" in log.read_text()
    replace(agent, sound)
    cluster.wait_for_agents()
    os.kill(cluster.agent()["warm"], signal.SIGKILL)
    wait_for(lambda: "the warm policy starts again: it ended with -9" in log.read_text())
    os.kill(cluster.the_one_named("shardguard-tend"), signal.SIGKILL)
    wait_for(lambda: "its supervisor has gone" in log.read_text())


@pytest.mark.root
def test_an_idle_agent_reads_neither_the_configuration_nor_the_installation(start_cluster):
    cluster = start_cluster(SETTINGS, embedded=False)
    command = ["strace", "-s300", "-e", "trace=%file,select,pselect6", "-p", str(cluster.agent()["agent"])]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as strace:
        looks = [""]  # the calls between two of its waits
        while len(looks) < 8:
            looks[-1] += (call := strace.stderr.readline())
            looks += [""] * ("select" in call or not call)
        strace.terminate()
    settled = "".join(looks[3:])
    assert str(cluster.state_dir) in settled
    assert str(cluster.etc) not in settled and str(cluster.installation.prefix) not in settled


def test_a_step_makes_it_look_for_a_change_that_inotify_does_not_report(start_cluster, public_path):
    """As one that another machine makes. Here the file is behind a link, in a folder that is not watched."""
    cluster = start_cluster(SETTINGS, embedded=False)
    gres = cluster.etc / "gres.conf"
    shutil.copy2(gres, public_path)
    (cluster.etc / "link").symlink_to(public_path / "gres.conf")
    (cluster.etc / "link").replace(gres)
    for _ in range(2):  # the first time, it may still be following the new link
        os.utime(gres)
        cluster.srun("--gres=shard:1")
        wait_for(lambda: inventory.load(str(cluster.state_dir), "n1").is_current())
