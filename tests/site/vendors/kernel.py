"""The files that GPU drivers have in /dev, /proc and /sys, simulated in a mount namespace.

What each rests on:

- /proc/driver/nvidia-caps/mig-minors and /proc/driver/nvidia/capabilities: NVIDIA's MIG user guide, under
  "Device Nodes and Capabilities". Slurm's gpu/nvml plugin reads the first.
- /sys/class/kfd: kfd_topology.c and kfd_process.c in Linux's drivers/gpu/drm/amd/amdkfd. /sys/class/drm:
  amdgpu_vram_mgr.c. AMD's own librocm_smi64 reads both, for Slurm's gpu/rsmi plugin.
- dmem.capacity and dmem.max: the regions and sizes in Slurm 26.11's guide to sharding.

The device files have a major number that no driver has, so a device cgroup can deny them, and none opens.
"""

import contextlib
import ctypes
import os
import shutil
import stat
import subprocess
from pathlib import Path
from typing import NamedTuple

from shardguard.sandbox.cluster import public_folder
from simulator.cards import MIB, capability
from tests.helpers.cgroups import CGROUPS, UNUSED_MAJOR

CLONE_NEWNS = 0x20000
KEPT_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "pts")
KEPT_CGROUPS = ("devices", "freezer")
KFD, DRM = Path("/sys/class/kfd/kfd"), Path("/sys/class/drm")
CAPABILITIES = Path("/proc/driver/nvidia/capabilities")

# Mounted in the order given, after those that they keep.
MOUNTS = f"""
mount --make-rprivate /
for name in {" ".join(KEPT_DEVICES)}; do
    if [ -d /dev/$name ]; then mkdir dev/$name; else touch dev/$name; fi
    mount --bind /dev/$name dev/$name
done
for name in {" ".join(KEPT_CGROUPS)}; do mkdir cgroup/$name; mount --bind {CGROUPS}/$name cgroup/$name; done
mknod -m 666 dev/ptmx c 5 2
mkdir -m 1777 dev/shm
ln -s /proc/self/fd dev/fd
mount --rbind dev /dev
mount --rbind cgroup {CGROUPS}
mount --bind class /sys/class
mount --bind driver /proc/driver
"""


def _call(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


@contextlib.contextmanager
def simulated():
    """Meanwhile this thread, and all that it starts, see a kernel without GPU drivers. It needs root."""
    folder, here, umask = public_folder("shardguard-kernel-"), os.getcwd(), os.umask(0o022)
    for name in ("dev", "cgroup", "class", "driver"):
        (folder / name).mkdir()
    with open("/proc/thread-self/ns/mnt") as outside:
        _call("unshare", CLONE_NEWNS)
        try:
            subprocess.run(["sh", "-ec", MOUNTS], cwd=folder, check=True)
            yield Kernel(folder)
        finally:
            _call("setns", outside.fileno(), CLONE_NEWNS)
            os.chdir(here)
            os.umask(umask)
            shutil.rmtree(folder)


class AmdGpu(NamedTuple):
    """A card, or a partition where several have one `bus`. Many Radeons have no `unique_id`."""

    render_minor: int
    bus: int
    memory_mib: int
    unique_id: int = 0

    @property
    def gpu_id(self):
        return 50000 + self.render_minor


def _write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        lines = (
            [f"{key} {value}" for key, value in content.items()] if isinstance(content, dict) else [content]
        )
        (folder / name).write_text("".join(f"{line}\n" for line in lines))


class Kernel:
    """Its methods write to the usual paths, so only `simulated` makes one."""

    def __init__(self, folder):
        self._devices = folder / "devices"
        self._minors = 0

    def device_file(self, name):
        path = Path("/dev", name)
        path.parent.mkdir(exist_ok=True)
        if not path.exists():
            self._minors += 1
            os.mknod(path, stat.S_IFCHR | 0o644, os.makedev(UNUSED_MAJOR, self._minors))

    def drm_device(self, render_minor, owner, **files):
        """`owner` is a PCI address, or the name of a platform device."""
        device = self._devices / owner
        _write(device, **files)
        for name in (f"card{render_minor - 128}", f"renderD{render_minor}"):
            for folder in (DRM, device / "drm" / name):
                folder.mkdir(parents=True, exist_ok=True)
            (DRM / name).symlink_to(device / "drm" / name)
            (DRM / name / "device").symlink_to(device)
            self.device_file(f"dri/{name}")

    def load_nvidia(self, gpus):
        for name in ("nvidiactl", *(f"nvidia{minor}" for minor in range(len(gpus.uuids)))):
            self.device_file(name)
        minors = {"config": 1, "monitor": 2}
        for gpu in range(len(gpus.uuids)):
            for gi in range(15):
                minors[f"gpu{gpu}/gi{gi}/access"] = capability(gpu, gi)
                minors.update({f"gpu{gpu}/gi{gi}/ci{ci}/access": capability(gpu, gi, ci) for ci in range(8)})
        _write(Path("/proc/driver/nvidia-caps"), **{"mig-minors": minors})

    def partition(self, gpus, gpu, instances):
        """As `SimulatedGpus.partition`, with the driver's files."""
        numbers = gpus.partition(gpu, instances)
        shutil.rmtree(CAPABILITIES / f"gpu{gpu}", ignore_errors=True)
        for _, _, gi, ci in instances:
            (CAPABILITIES / f"gpu{gpu}/mig/gi{gi}/ci{ci}").mkdir(parents=True)
            for minor in (capability(gpu, gi), capability(gpu, gi, ci)):
                self.device_file(f"nvidia-caps/nvidia-cap{minor}")
        return numbers

    def load_amdgpu(self, gpus):
        """Node 0 is the processor. A card's first partition has its PCI device, and the others none."""
        self.device_file("kfd")
        self._amd_gpus, nodes = gpus, KFD / "topology/nodes"
        _write(KFD / "proc")
        _write(KFD / "topology", generation_id=len(gpus))
        _write(nodes / "0", gpu_id=0, name="", properties={"cpu_cores_count": 64, "drm_render_minor": 0})
        _write(nodes / "0/mem_banks/0", properties={"heap_type": 0, "size_in_bytes": 512 << 30})
        (nodes / "0/io_links").mkdir()
        for number, gpu in enumerate(gpus, 1):
            family = [other for other in gpus if other.bus == gpu.bus]
            properties = {"cpu_cores_count": 0, "simd_count": 416, "mem_banks_count": 1, "io_links_count": 1}
            properties.update(gfx_target_version=90010, vendor_id=0x1002, device_id=0x740F)
            properties.update(simd_per_cu=4, array_count=8, simd_arrays_per_engine=1, cu_per_simd_array=14)
            properties.update(location_id=gpu.bus << 8 | family.index(gpu), domain=0, hive_id=0)
            properties.update(drm_render_minor=gpu.render_minor, local_mem_size=0, unique_id=gpu.unique_id)
            node = nodes / str(number)
            _write(node, gpu_id=gpu.gpu_id, name="aldebaran", properties=properties)
            _write(node / "mem_banks/0", properties={"heap_type": 1, "size_in_bytes": gpu.memory_mib * MIB})
            link = {"type": 2, "node_from": number, "node_to": 0, "weight": 20}
            _write(
                node / "io_links/0", properties={**link, "min_bandwidth": 0, "max_bandwidth": 0, "flags": 1}
            )
            if gpu != family[0]:
                self.drm_device(gpu.render_minor, f"amdgpu_xcp_{number}")
                continue
            files = {"vendor": "0x1002", "device": "0x740f", "product_name": "mi210", "numa_node": 0}
            files.update(subsystem_vendor="0x1002", subsystem_device="0x0c34", vbios_version="113-D67301-063")
            files.update(mem_info_vram_total=sum(part.memory_mib for part in family) * MIB)
            files.update({"unique_id": f"{gpu.unique_id:016x}"} if gpu.unique_id else {})
            self.drm_device(gpu.render_minor, f"0000:{gpu.bus:02x}:00.0", **files)

    @contextlib.contextmanager
    def on_amd(self, pid, held):
        """Meanwhile the process has opened /dev/kfd. `held` has its bytes by render minor."""
        folder = KFD / f"proc/{pid}"
        draft = folder.with_name("draft")
        _write(draft, **{f"vram_{gpu.gpu_id}": held.get(gpu.render_minor, 0) for gpu in self._amd_gpus})
        draft.rename(folder)
        try:
            yield folder
        finally:
            shutil.rmtree(folder)

    def register_dmem(self, regions):
        """`regions` has each one's bytes by its name."""
        _write(CGROUPS, **{"dmem.capacity": regions})

    def limit_dmem(self, cgroup, limits):
        """`cgroup` is a path as /proc/PID/cgroup has it, and `limits` has bytes or "max" by region."""
        _write(CGROUPS / cgroup.lstrip("/"), **{"dmem.max": limits})
