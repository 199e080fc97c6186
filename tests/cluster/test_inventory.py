"""The node finds its GPUs by itself, and a launch copes when it cannot."""

import os
import shutil
import signal
import subprocess

import pytest

from shardguard.inventory import inventory
from shardguard.inventory.device import Device
from shardguard.plan import Plan
from shardguard.sandbox.config import Layout
from tests.cluster.shorthand import ONE
from tests.helpers import cases
from tests.helpers.clusters import wait_for
from tests.helpers.simgpu import SimulatedGpus

GIB = 1 << 30


def lone_agent(cluster):
    """Its id, once it has no helper. A new agent mends the inventory too, and would hide a crash."""
    return wait_for(lambda: len(found := cluster.running("agent.main()")) == 1 and found[0])


def test_memory_and_uuid_follow_the_device_not_slurms_index(start_cluster, public_path):
    case = cases.load("gres")["layouts"]["interleaved"]
    layout = Layout(case["slurm_conf"].removeprefix("Gres="), tuple(case["gres_conf"]))
    gpus = SimulatedGpus(public_path, memory_mib=[81920, 16384, 40960])
    cluster = start_cluster("headroom=0", gpus=gpus, layouts=[layout])
    assert [(gpu.shards, gpu.type, gpu.memory // GIB, gpu.uuid) for gpu in cluster.devices()] == [
        (8, "a100", 80, gpus.uuids[0]),
        (4, "a100", 40, gpus.uuids[2]),
        (2, "t4", 16, gpus.uuids[1]),
    ]
    cluster.hold("--gres=shard:8")
    env = cluster.srun("--gres=shard:3").env
    assert env["SHARDGUARD_LIMIT_MB"] == "30720"
    assert Plan.decode(env["SHARDGUARD_PLAN"]).gpus[0].uuid == gpus.uuids[2]


def test_a_card_split_by_mig_lends_no_size(start_cluster, public_path):
    cluster = start_cluster(
        "gpu_memory=16G", gpus=SimulatedGpus(public_path, memory_mib=[16384] * 2, mig=[0])
    )
    env = cluster.srun("--gres=shard:1").env
    assert (env["SLURM_STEP_GPUS"], env["SHARDGUARD_FRACTION"]) == ("0", "0.25")


@pytest.mark.parametrize("fault", ["hang", "init"])
def test_no_launch_waits_for_nvml_and_the_size_comes_when_it_answers(start_cluster, public_path, fault):
    gpus = SimulatedGpus(public_path, memory_mib=[16384] * 2)
    gpus.set_nvml_faults(fault)
    cluster = start_cluster("on_error=fail", daemon_env=gpus.env())
    wait_for(cluster.devices)
    assert cluster.srun("--gres=shard:1").env["SHARDGUARD_FRACTION"] == "0.25"
    agents = cluster.running("agent.main()")  # with its helper
    gpus.set_nvml_faults()
    wait_for(lambda: cluster.devices()[0].memory)
    assert lone_agent(cluster) in agents
    assert cluster.srun("--gres=shard:1").env["SHARDGUARD_FRACTION"] == ONE


def test_the_keeper_keeps_no_helper_once_nvml_has_answered(start_cluster, public_path):
    cluster = start_cluster(gpus=SimulatedGpus(public_path, [16384] * 2), embedded=False)
    children = ("ps", "--ppid", str(cluster.agent()["agent"]), "-o", "comm=")
    wait_for(lambda: cluster.run(*children).stdout == "shardguard-warm\n")


def test_a_hung_nvml_ends_with_slurmd(start_cluster, public_path):
    gpus = SimulatedGpus(public_path, memory_mib=[16384] * 2)
    gpus.set_nvml_faults("hang")
    cluster = start_cluster(daemon_env=gpus.env())
    wait_for(lambda: len(cluster.running("agent.main()")) == 2)
    os.kill(cluster.pid("n1"), signal.SIGKILL)
    wait_for(lambda: not cluster.running("agent.main()"))


def test_the_plugin_works_before_slurmd_has_been_restarted_with_it(start_cluster):
    cluster = start_cluster(plugin=False, layouts=[Layout.of([("a100", 8)])])
    cluster.configure("on_error=fail")
    assert cluster.srun("--gres=shard:1").env["SHARDGUARD_FRACTION"] == "0.125"


def test_a_changed_gres_conf_is_taken_up(start_cluster):
    cluster = start_cluster("on_error=fail", layouts=[Layout.of([("a100", 4), ("a100", 6)])])
    assert cluster.srun("--gres=shard:1").env["SHARDGUARD_FRACTION"] == "0.25"
    cluster.nodes["n1"] = Layout.of([("a100", 8), ("a100", 2)])
    cluster.write_slurm_conf()
    for daemon in ("n1", "slurmctld"):  # Slurm takes new counts at a restart only
        cluster.stop_daemon(daemon)
    for daemon in ("slurmctld", "n1"):
        cluster.start_daemon(daemon)
    cluster.wait_for_nodes()
    assert cluster.srun("--gres=shard:1").env["SHARDGUARD_FRACTION"] == "0.125"
    wait_for(lambda: [device.shards for device in cluster.devices()] == [8, 2])


def test_the_inventory_follows_the_configuration_without_a_restart(start_cluster):
    cluster = start_cluster()
    wait_for(cluster.devices)
    agent = lone_agent(cluster)
    cluster.nodes["n1"] = Layout.of([("a100", 6), ("a100", 2)])
    cluster.write_slurm_conf()
    wait_for(lambda: [device.shards for device in cluster.devices()] == [6, 2])
    assert lone_agent(cluster) == agent


DAMAGE = {
    "removed": lambda state: shutil.rmtree(state),
    "truncated": lambda state: os.truncate(state / "n1/inventory", 150),
    "rubbish": lambda state: (state / "n1/inventory").write_bytes(os.urandom(4096)),
    "a pipe": lambda state: ((state / "n1/inventory").unlink(), os.mkfifo(state / "n1/inventory")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_state_dir_gives_a_right_cap_and_is_mended(start_cluster, public_path, damage):
    cluster = start_cluster("on_error=fail layers=env,driver", gpus=SimulatedGpus(public_path, [16384] * 2))
    agent = lone_agent(cluster)
    DAMAGE[damage](cluster.state_dir)
    assert cluster.srun("--gres=shard:1").env["SHARDGUARD_FRACTION"] in ("0.25", ONE)
    wait_for(cluster.devices)
    assert cluster.srun("--gres=shard:1").env["SHARDGUARD_FRACTION"] == ONE
    assert lone_agent(cluster) == agent


@pytest.mark.root
@pytest.mark.parametrize("options", ["ro", "size=4k,nr_inodes=1"])
def test_a_read_only_or_full_state_dir_still_gives_a_cap(start_cluster, public_path, options):
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"mode=755,{options}", "tmpfs", public_path], check=True)
    try:
        cluster = start_cluster(f"state_dir={public_path} gpu_memory=16G")
        result = cluster.srun("--gres=shard:1", "--shardguard=on")
        env = result.env
        assert "error: cannot make the job's ledger" in result.stderr
        assert env["SHARDGUARD_FRACTION"] == ONE
        assert "SHARDGUARD_LEDGER" not in env
        assert "cannot keep the state of job" in cluster.logged()[0]
    finally:
        subprocess.run(["umount", "--lazy", public_path], check=True)


def test_a_card_has_its_size_again_once_mig_is_off(start_cluster, public_path):
    cluster = start_cluster(gpus=SimulatedGpus(public_path, [16384] * 2))
    cluster.stop_daemon("n1")
    wait_for(lambda: not cluster.running("agent.main()"))
    kept = inventory.load(str(cluster.state_dir), "n1")
    kept.devices[0] = Device(4, "a100", kept.devices[0].file, mig=True)
    (cluster.state_dir / "n1/inventory").write_bytes(inventory.encode(kept))
    cluster.start_daemon("n1")
    wait_for(lambda: [(gpu.mig, gpu.memory) for gpu in cluster.devices()] == [(False, 16 * GIB)] * 2)


def test_a_launch_does_not_wait_for_a_gres_conf_that_slurmd_refuses(start_cluster):
    cluster = start_cluster("timeout=3000")
    wait_for(cluster.devices)
    agent = lone_agent(cluster)
    with open(cluster.etc / "gres.conf", "a") as conf:
        print("Name=gpu File=/dev/null Count=x", file=conf)
    assert cluster.srun("--gres=shard:1").env["SHARDGUARD_FRACTION"] == "0.25"
    (cluster.state_dir / "n1/inventory").unlink()
    wait_for(cluster.devices)
    assert lone_agent(cluster) == agent
