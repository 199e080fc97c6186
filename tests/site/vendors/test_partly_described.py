"""Cards of which NVML tells only a part, and cards that gres.conf names by another file than nvidiaN."""

import os
import subprocess

import pytest

from simulator import build
from simulator.cards import Kernel
from tests.hardware.each_gpu import check_cuda_jobs
from tests.helpers import cgroups
from tests.helpers.clusters import wait_for
from tests.helpers.simgpu import SimulatedGpus
from tests.site.monitor.actors import Holder
from tests.site.vendors.nodes import MIB, SETTINGS, Node

pytestmark = cgroups.MARKS


def one_gpu(installation, kernel, gpus, file="nvidia0", settings=SETTINGS):
    kernel.device_file(file)
    lines = [f"Name=gpu File=/dev/{file}", "Name=shard Count=4"]
    return Node(installation, "gpu:1,shard:4", lines, gpus, settings=settings)


def test_gpu_memory_gives_the_size_that_nvml_does_not(installation, kernel, public_path):
    """As on a GB10, which shares the host's memory."""
    host_mib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") // MIB
    gpus = SimulatedGpus(public_path, [max(host_mib, 16384)], unified=[0])
    with one_gpu(installation, kernel, gpus) as cluster:
        holder = Holder(cluster, 100, "--gres=shard:1")
        assert cluster.uses() == {holder.id: (0, 100, None, None)}
        assert "cannot size GPU 0" in cluster.findings()
        holder.release()
        take = ["srun", "--gres=shard:1", gpus.take_gpu_memory]
        assert f": {host_mib // 4 - 900} MiB" in cluster.run(*take).stdout

        cluster.configure(f"{SETTINGS} gpu_memory=16G")
        assert f"{4096 - 900} MiB" in cluster.run(*take).stdout
        holder = Holder(cluster, 6144, "--gres=shard:1")
        assert cluster.uses() == {holder.id: (0, 6144, 4096, True)}
        assert cluster.devices()[0].uuid == gpus.uuids[0] and "warning" not in cluster.findings()
        holder.release()
        assert check_cuda_jobs(cluster) == [8192]


def test_an_nvml_without_the_third_revision_of_its_process_lists_is_read(installation, kernel, public_path):
    """As before driver 510. For a missing revision pynvml raises an error that is no NVMLError."""
    gpus = SimulatedGpus(public_path)
    (public_path / "old.map").write_text("{ local: nvmlDeviceGet*RunningProcesses_v3; };")
    sources = [*build.COMMON, *build.SOURCES.glob("nvml*.c")]
    build.link(public_path, "libnvidia-ml.so.1", *sources, "-Wl,--version-script=old.map")
    exported = subprocess.check_output(["nm", "-D", public_path / "libnvidia-ml.so.1"], text=True)
    assert "RunningProcesses_v2" in exported and "RunningProcesses_v3" not in exported
    with one_gpu(installation, kernel, gpus) as cluster:
        holder = Holder(cluster, 5000, "--gres=shard:1")
        assert cluster.uses() == {holder.id: (0, 5000, 4096, True)}


@pytest.mark.parametrize("faults", [["no_minor"], ["no_minor", "no_uuid"]])
def test_a_nodes_only_card_is_its_only_gpu_whatever_the_file(installation, kernel, public_path, faults):
    """Under WSL the file is /dev/dxg, and NVML gives no minor number."""
    gpus = SimulatedGpus(public_path, kernel=Kernel(has_device=False))
    gpus.set_nvml_faults(*faults)
    with one_gpu(installation, kernel, gpus, "dxg", f"{SETTINGS} compute=share") as cluster:
        env = cluster.srun("--gres=shard:1").env
        assert (
            "slices=" not in env["SHARDGUARD_PLAN"] and "compute=share changes nothing" in cluster.findings()
        )
        assert (env["SHARDGUARD_LIMIT_MB"], env["SHARDGUARD_FRACTION"]) == ("3584", "0.21875")
        assert "SHARDGUARD_LEDGER" not in env and "so only env, python can hold there" in cluster.findings()
        holder = Holder(cluster, 5000, "--gres=shard:1")
        assert cluster.uses() == {holder.id: (0, 5000, 4096, True)}


def test_render_nodes_lead_to_their_cards_and_another_vendors_gets_the_given_size(
    installation, kernel, public_path
):
    gpus = SimulatedGpus(public_path, [16384, 40960])
    kernel.drm_device(128, "0000:02:00.0", vendor="0x10de")  # the simulated card 1
    kernel.drm_device(129, "0000:01:00.0", vendor="0x10de")
    kernel.drm_device(130, "0000:79:00.0", vendor="0x8086")
    lines = [f"Name=gpu Type=t{n} File=/dev/dri/renderD{128 + n}" for n in range(3)]
    gres, settings = "gpu:t0:1,gpu:t1:1,gpu:t2:1,shard:12", f"{SETTINGS} gpu_memory=t2:48G"
    with Node(installation, gres, [*lines, "Name=shard Count=12"], gpus, settings=settings) as cluster:
        found = wait_for(lambda: [(gpu.uuid, gpu.memory // MIB) for gpu in cluster.devices()])
        assert found == [(gpus.uuids[1], 40960), (gpus.uuids[0], 16384), ("", 0)]
        assert "cannot monitor GPU 2: it is neither NVIDIA's nor AMD's" in cluster.findings()
        fractions = []
        for _ in range(3):
            fractions.append(cluster.srun("--gres=shard:1").env["SHARDGUARD_FRACTION"])
            cluster.hold("--gres=shard:4")
        assert fractions == ["0.2375", "0.21875", "0.239583"]
