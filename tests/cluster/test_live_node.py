"""Finding a node's GPUs disturbs nothing on it, under the configurations that sites run."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from shardguard.errors import SlurmError
from shardguard.inventory import inventory
from shardguard.inventory.slurmd import Slurmd
from shardguard.sandbox.cluster import find_program
from shardguard.sandbox.config import Layout
from tests.cluster.shorthand import SHOW, caps, slurm_release
from tests.helpers.cgroups import CGROUPS, UnifiedCluster
from tests.helpers.clusters import TestCluster, wait_for
from tests.helpers.simgpu import SimulatedGpus

needs_auth_slurm = pytest.mark.skipif(slurm_release() < (23, 11), reason="auth/slurm came with Slurm 23.11")
MODES = [
    pytest.param({}, id="munge"),
    pytest.param({"configless": True}, id="configless", marks=pytest.mark.root),
    pytest.param({"auth": "slurm"}, id="auth/slurm", marks=[pytest.mark.root, needs_auth_slurm]),
    pytest.param(
        {"auth": "slurm", "configless": True}, id="both", marks=[pytest.mark.root, needs_auth_slurm]
    ),
]


@pytest.fixture
def gpus(public_path):
    return SimulatedGpus(public_path / "gpus", [16384] * 2)


def limit(cluster, *arguments):
    return cluster.srun("--gres=shard:1", *arguments).env.get("SHARDGUARD_LIMIT_MB")


def daemons_files(cluster):
    """The identity and age of the node's sockets, pid file and hwloc file."""
    spool = cluster.folder / "spool"
    paths = [*cluster.run_dir().glob("slurm/*"), spool / "n1.pid", *spool.glob("n1/hwloc_topo_whole.xml")]
    return {path: (path.lstat().st_ino, path.lstat().st_mtime_ns) for path in paths}


def nodes_conf(cluster, name):
    """The configuration file that the node reads. A configless node has its own copy."""
    return Path(cluster.run("sh", "-c", "realpath $SLURM_CONF").stdout.strip()).with_name(name)


def renew_inventory(cluster):
    """Makes the keeper run `slurmd -G` again, and waits for the result."""
    os.utime(nodes_conf(cluster, "gres.conf"))
    wait_for(lambda: inventory.load(str(cluster.state_dir), "n1").is_current())


@pytest.mark.parametrize("mode", MODES)
def test_the_keeper_leaves_the_live_slurmd_alone(start_cluster, gpus, mode):
    cluster = start_cluster("on_error=fail", gpus=gpus, **mode)
    assert limit(cluster) == "3584"
    before = daemons_files(cluster)
    assert (cluster.run_dir() / "slurm/sack.socket" in before) == ("auth" in mode)
    renew_inventory(cluster)
    assert daemons_files(cluster) == before
    assert caps(cluster.sbatch(f"squeue >/dev/null && srun {SHOW}", "--gres=shard:1")) == ["0.21875"]
    assert cluster.drained() == []


@pytest.mark.parametrize("mode", MODES)
def test_the_inventory_is_made_again_after_a_reconfiguration(start_cluster, gpus, mode):
    cluster = start_cluster("on_error=fail", gpus=gpus, **mode)
    for layout in ([("a100", 4), ("a100", 4)], [("a100", 6), ("a100", 2)]):
        cluster.nodes["n1"] = Layout.of(layout)
        cluster.write_slurm_conf()
        (cluster.state_dir / "n1/inventory").unlink()
        assert cluster.run("scontrol", "reconfigure", user="root").returncode == 0
        expected = [(shards, 16 << 30) for _, shards in layout]
        wait_for(lambda: [(gpu.shards, gpu.memory) for gpu in cluster.devices()] == expected)  # noqa: B023
    assert cluster.run("squeue").returncode == 0


def traced(cluster, *command):
    """Runs a command as root, and gives the system calls that name a file or a socket."""
    log = cluster.work / "trace"
    strace = ["strace", "-f", "-qq", "-s300", "-e", "trace=%file,connect,bind", "-o", log]
    result = cluster.run(*strace, *command, user="root")
    return result, log.read_text().splitlines()


LIST_GPUS = """
import sys
sys.path.insert(0, sys.argv[1])
from shardguard.inventory.slurmd import Slurmd
print([gpu.shards for gpu in Slurmd.started_as(sys.argv[2], ["-Nn1", *sys.argv[3:]]).devices(60)])
"""
WRITES = re.compile(
    r"\b(bind|unlink|mkdir|rmdir|rename|symlink|chmod|chown|mount)\w*\(|O_WRONLY|O_RDWR|O_CREAT"
)


@pytest.mark.parametrize("flags", [[], ["-Z", "-Nn1", "--conf=Gres=gpu:a100:2,shard:a100:8"]], ids=["", "-Z"])
@pytest.mark.parametrize("mode", MODES)
def test_the_second_slurmd_writes_only_to_its_own_folder_and_reaches_no_slurm_daemon(
    start_cluster, mode, flags
):
    cluster = start_cluster(plugin=False, **mode)
    cluster.hold("--gres=shard:1")  # so that there is a slurmstepd to reach
    program = ["/usr/bin/python3", "-IBc", LIST_GPUS, cluster.installation.packages, find_program("slurmd")]
    result, calls = traced(cluster, *program, *flags)
    assert result.stdout == "[4, 4]\n", result.stderr
    (slurmd, *_) = (call.split()[0] for call in calls if '["slurmd", "-G"' in call)
    pids = [call.split()[0] for call in calls]
    older = set(pids[: pids.index(slurmd)])  # not by their numbers, which wrap around
    calls = [call for pid, call in zip(pids, calls) if pid not in older and "resumed>" not in call]
    harmless = ("shardguard-gres-", '"/dev/null"', "AF_NETLINK")
    assert [call for call in calls if WRITES.search(call) and not any(map(call.__contains__, harmless))] == []
    services = ("/dev/log", "nscd", "/munge/socket", "/run/systemd/", "/sss/", ".X11-unix", "htons(60")
    assert [call for call in calls if "connect(" in call and not any(map(call.__contains__, services))] == []
    assert [call for call in calls if "/spool/n1" in call and "conf-cache" not in call] == []


@pytest.mark.root
@pytest.mark.skipif(not (CGROUPS / "memory").is_dir(), reason="the sandbox has cgroups under v1 only")
@pytest.mark.parametrize("forced", ["", "Slurmd._cgroup_plugins = lambda _: ['cgroup/v1']"], ids=["", "v1"])
def test_the_second_slurmd_keeps_the_memory_limit_of_the_cgroup_that_it_starts_in(start_cluster, forced):
    """From Slurm 25.05 a slurmd with the cgroup/v1 plugin lifts it, and the agent shares slurmd's cgroup."""
    cluster = start_cluster(plugin=False)
    parent = re.search(r":memory:/(.*)", Path("/proc/self/cgroup").read_text())[1]
    own = CGROUPS / "memory" / parent / cluster.folder.name
    own.mkdir()
    try:
        (own / "memory.limit_in_bytes").write_text(str(1 << 30))
        enter = ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', own]
        program = ["/usr/bin/python3", "-IBc", LIST_GPUS.replace("print(", f"{forced}\nprint(")]
        result = cluster.run(
            *enter, *program, cluster.installation.packages, find_program("slurmd"), user="root"
        )
        assert result.stdout == "[4, 4]\n", result.stderr
        assert int((own / "memory.limit_in_bytes").read_text()) == 1 << 30
    finally:
        own.rmdir()


@pytest.mark.parametrize("mode", MODES)
def test_no_command_starts_a_second_slurmd(start_cluster, gpus, mode):
    cluster = start_cluster(plugin=False, gpus=gpus, **mode)
    draft = cluster.work / "draft.conf"
    draft.write_text(cluster.installation.plugstack_line(f"state_dir={cluster.state_dir}"))
    job, before = cluster.hold("--gres=shard:1"), daemons_files(cluster)
    said = {}
    for command in ("check", "status", "fit 1G", "watch --once", f"explain {job}"):
        arguments = [*command.split(), "--node=n1", "--plugstack", draft]
        said[command], calls = traced(cluster, cluster.installation.command, *arguments)
        assert [call for call in calls if "execve(" in call and '"-G"' in call] == []
        assert "Traceback" not in said[command].stderr
    assert "each GPU's memory, its own shard count and whether it can be monitored" in said["check"].stdout
    assert "has no inventory" in said["status"].stdout
    assert daemons_files(cluster) == before
    assert cluster.run("squeue").returncode == 0


@pytest.mark.parametrize("mode", MODES)
def test_a_launch_runs_slurmd_only_where_slurm_gives_no_counts(start_cluster, mode):
    cluster = start_cluster("gpu_memory=16G layers=env,python on_error=fail", **mode)
    wait_for(cluster.devices)  # so the agent's own run is over
    line = nodes_conf(cluster, "plugstack.conf")
    line.write_text(line.read_text().replace(str(cluster.state_dir), "/proc/none"))  # which has no inventory
    # `work` is slurmd's TMPDIR, so making the private folder would change its time.
    before, time_of_folder = daemons_files(cluster), cluster.work.stat().st_mtime_ns
    assert limit(cluster) == "3584"
    assert (cluster.work.stat().st_mtime_ns != time_of_folder) == (cluster.release < (23, 11))
    assert daemons_files(cluster) == before


def start_with_nodes_in(installation, gpus, include, file):
    """A cluster whose slurm.conf has an Include in place of its nodes, which are in `file`."""
    cluster = TestCluster(installation, "on_error=fail", gpus)
    head, name, rest = (cluster.etc / "slurm.conf").read_text().partition("NodeName=")
    (cluster.etc / file).parent.mkdir(mode=0o755, exist_ok=True)
    (cluster.etc / file).write_text(name + rest)
    (cluster.etc / "slurm.conf").write_text(f"{head}Include {include}\n")
    return cluster


def test_an_include_beside_the_configuration_folder_is_not_looked_for_in_the_temporary_one(
    installation, gpus
):
    cluster = start_with_nodes_in(installation, gpus, "../site/nodes.conf", "../site/nodes.conf")
    (cluster.work / "site").mkdir()  # in slurmd's TMPDIR, where any user could make it
    (cluster.work / "site/nodes.conf").write_text("NodeName=n1 Gres=gpu:a100:2,shard:a100:2 Planted=yes\n")
    with cluster:
        assert limit(cluster) == "3584"


def test_an_edit_to_a_file_included_by_the_clusters_name_renews_the_inventory(installation, gpus):
    with start_with_nodes_in(installation, gpus, "%c-nodes.conf", "sandbox-nodes.conf") as cluster:
        old = inventory.load(str(cluster.state_dir), "n1")
        with open(cluster.etc / "sandbox-nodes.conf", "a") as nodes:
            nodes.write("# edited\n")
        assert not old.is_current()
        wait_for(lambda: inventory.load(str(cluster.state_dir), "n1").is_current())


def test_a_nested_include_that_could_mean_two_files_means_the_one_that_slurm_reads(installation):
    cluster = start_with_nodes_in(installation, None, "sub/all.conf", "sub/nodes.conf")
    (cluster.etc / "sub/all.conf").write_text("Include nodes.conf\n")
    (cluster.etc / "nodes.conf").write_text((cluster.etc / "sub/nodes.conf").read_text().replace(":8", ":4"))
    (cluster.etc / "gres.conf").write_text(f"Name=gpu Type=a100 File={cluster.folder}/dev/nvidia[0-1]\n")
    with cluster:
        total = cluster.run("sinfo", "-h", "-p", "gpu", "-o", "%G").stdout.strip().rpartition(":")[2]
        assert sum(gpu.shards for gpu in wait_for(cluster.devices)) == int(total)


def test_includes_in_gres_conf_are_followed_and_a_missing_one_is_a_fault(start_cluster, monkeypatch):
    cluster = start_cluster(plugin=False)
    monkeypatch.setenv("SLURM_CONF", str(cluster.etc / "slurm.conf"))
    shutil.move(cluster.etc / "gres.conf", cluster.folder / "gpus.conf")
    (cluster.etc / "gres.conf").write_text("include ../gpus.conf # the cards\n")
    daemon = Slurmd(find_program("slurmd"), "n1")
    assert [gpu.shards for gpu in daemon.devices(60)] == [4, 4]
    (cluster.folder / "gpus.conf").unlink()
    with pytest.raises(SlurmError, match=r"the included file .*gpus\.conf does not exist"):
        daemon.devices(60)


def test_a_slurmd_that_detaches_unless_told_not_to_gives_its_gpus_and_a_silent_one_is_a_fault(
    start_cluster, monkeypatch, tmp_path
):
    """Slurm 24.11.0 to 24.11.2 print nothing for -G without -D."""
    monkeypatch.setenv("SLURM_CONF", str(start_cluster(plugin=False).etc / "slurm.conf"))
    stand_in = tmp_path / "slurmd"
    stand_in.write_text(f'#!/bin/sh\ncase " $* " in *" -D "*) exec {find_program("slurmd")} "$@";; esac\n')
    stand_in.chmod(0o755)
    assert [gpu.shards for gpu in Slurmd(str(stand_in), "n1").devices(60)] == [4, 4]
    with pytest.raises(SlurmError, match="it printed nothing"):
        Slurmd("/bin/true", "n1").devices(60)


@pytest.mark.parametrize(
    ("layout", "types", "count"),
    [(Layout("", ()), "", 0), (Layout("gpu:1", ("Name=gpu File=/dev/nvidia0",)), "gpu,shard", 1)],
)
def test_a_node_without_shards_has_an_inventory_and_no_process_of_ours(start_cluster, layout, types, count):
    cluster = start_cluster(layouts=[layout], slurm_conf={"GresTypes": types})
    assert len(wait_for(lambda: inventory.load(str(cluster.state_dir), "n1")).devices) == count
    wait_for(lambda: not cluster.running(str(cluster.installation.library)))
    health = cluster.run(cluster.installation.command, "check", "--health", user="root")
    assert (health.returncode, health.stdout) == (0, "")
    assert "SHARDGUARD_FRACTION" not in cluster.srun().env


def test_the_files_of_a_mig_instance_are_one_gpu_and_shift_no_other(installation, public_path):
    lines = (
        "Name=gpu Type=a100 File=/dev/nvidia0",
        "Name=gpu Type=mig MultipleFiles=/dev/nvidia1,/dev/nvidia-caps/nvidia-cap[21-22]",
        "Name=gpu Type=t4 File=/dev/nvidia2",
        "Name=shard Count=12",
    )
    gpus = SimulatedGpus(public_path, [40960, 40960, 16384], mig=[1])
    layout = Layout("gpu:a100:1,gpu:mig:1,gpu:t4:1,shard:12", lines)
    cluster = TestCluster(installation, "on_error=fail", gpus, [layout])
    (cluster.folder / "dev/nvidia-caps").mkdir(mode=0o755)
    for number in (21, 22):
        (cluster.folder / f"dev/nvidia-caps/nvidia-cap{number}").symlink_to("/dev/null")
    with cluster:
        found = [(gpu.type, gpu.shards, gpu.mig) for gpu in cluster.devices()]
        if cluster.release < (23, 2):  # which itself spreads the shards over the five files
            assert [shards for _, shards, _ in found] == [2, 2, 2, 3, 3]
            assert cluster.run("srun", "--immediate=2", "--gres=shard:4", "true").returncode != 0
            return
        assert found == [("a100", 4, False), ("mig", 4, True), ("t4", 4, False)]
        cluster.hold("--gres=shard:4"), cluster.hold("--gres=shard:4")
        assert limit(cluster) == "3584"


class UnlistedNode(TestCluster):
    """Its slurmd does not know from slurm.conf which node it is."""

    def __init__(self, installation, gpus, flags, node_line):
        self._flags = flags
        super().__init__(
            installation, "on_error=fail", gpus, slurm_conf={"MaxNodeCount": "2", "TreeWidth": "65533"}
        )
        conf = self.etc / "slurm.conf"
        text = re.sub(r"NodeName=.*", node_line, conf.read_text())
        conf.write_text(f"SlurmdPort={self._ports[1]}\n{text}")

    def slurmd_flags(self, node):
        return ["-D", *self._flags]


GRES = "Gres=gpu:a100:2,shard:a100:8"


def own_hardware():
    described = subprocess.check_output([find_program("slurmd"), "-C"], text=True)
    return " ".join(
        re.findall(r"(?:CPUs|Boards|SocketsPerBoard|CoresPerSocket|ThreadsPerCore)=\d+", described)
    )


def test_a_node_that_is_not_told_its_name_has_the_one_that_slurmd_finds(installation, gpus):
    line = f"NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 {own_hardware()} {GRES}"
    with UnlistedNode(installation, gpus, [], line) as cluster:
        assert limit(cluster) == "3584"


def test_a_future_node_finds_its_name_where_slurm_has_a_prefix_of_its_own(tmp_path, monkeypatch, mocker):
    for folder in ("bin", "sbin"):
        (tmp_path / folder).mkdir()
    (tmp_path / "bin/scontrol").write_text("#!/bin/sh\necho NodeName=future7 NodeHostName=gpuhost\n")
    (tmp_path / "bin/scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", "/nonexistent")
    mocker.patch("socket.gethostname", return_value="gpuhost.example")
    daemon = Slurmd.started_as(f"{tmp_path}/sbin/slurmd", ["-F"])
    daemon.find_name(60)
    assert daemon.node == "future7"


def test_a_future_node_has_its_inventory_under_the_name_that_the_controller_gave_it(installation, gpus):
    with UnlistedNode(
        installation, gpus, ["-F"], f"NodeName=n1 {own_hardware()} {GRES} State=FUTURE"
    ) as cluster:
        assert limit(cluster) == "3584"


@pytest.mark.parametrize(
    ("conf", "defaults"),
    [
        (GRES, ""),
        (GRES + " {hardware}", ""),
        ("Feature=x", f"NodeName=DEFAULT {GRES}"),
        ("Feature=x", f"nodename=default {GRES} {{hardware}}"),
    ],
)
def test_a_dynamic_node_has_an_inventory(installation, gpus, conf, defaults):
    conf, defaults = (text.format(hardware=own_hardware()) for text in (conf, defaults))
    with UnlistedNode(installation, gpus, ["-Z", "-Nn1", f"--conf={conf}"], defaults) as cluster:
        assert limit(cluster) == "3584"


@pytest.mark.root
@pytest.mark.skipif(slurm_release() < (23, 11), reason="slurmd executes itself anew from Slurm 23.11")
def test_a_slurmd_in_a_container_outlasts_its_reconfigurations(installation):
    """Slurm 24.11 exits if a process of slurmd's cgroup ends just then, as the agent's would."""
    with UnifiedCluster(installation, "gpu_memory=16G", embedded=False) as cluster:
        for _ in range(4):
            old, starts = set(cluster.agent().values()), cluster.log().count("slurmd started on")
            assert cluster.run("scontrol", "reconfigure", user="root").returncode == 0
            wait_for(lambda: not old.intersection(cluster.processes()))  # noqa: B023
            wait_for(lambda: cluster.log().count("slurmd started on") > starts)  # noqa: B023
            cluster.wait_for_agents()
        assert limit(cluster) and cluster.launches()["warm"] == 1
