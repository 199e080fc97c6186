"""Makes the simulated cards, reads their use, and injects faults into their NVML."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import shutil
import struct
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from . import build

MIB = 1 << 20
MAX_CARDS, MAX_CLIENTS, MAX_SLICES = 16, 16384, 16
SLICING = ("taken", "only_usual", "refused", "mps")
LISTS = {"compute": 1, "graphics": 2, "mps": 4}
FAULTS = {"hang": 1, "init": 2, "use_unknown": 4, "lost": 8, "host_pids": 16}
FAULTS.update(no_memory=32, no_minor=64, no_uuid=128)


class Instance(NamedTuple):
    """A MIG instance. Those with the same `gpu_instance` have its size, but do not share its memory here."""

    profile: str  # "1g.10gb"
    memory_mib: int
    gpu_instance: int
    compute_instance: int = 0


class Kernel(NamedTuple):
    """How the libraries ask the kernel driver for memory. The defaults are those of driver 535 and later."""

    alloc_size: int = 48
    status_offset: int = 40
    video_class: int = 0x40
    has_device: bool = True  # False as under WSL, where no request goes through /dev/nvidiactl


def capability(minor: int, gpu_instance: int, compute_instance: int = -1) -> int:
    """The number of a file in /dev/nvidia-caps. Each card has 15 GPU instances of 8 compute instances."""
    return 3 + 135 * minor + 9 * gpu_instance + 1 + compute_instance


class _Card(ctypes.Structure):
    _fields_ = (
        ("total", ctypes.c_uint64),
        ("peak", ctypes.c_uint64),
        ("mig", ctypes.c_uint32),
        ("nvml_faults", ctypes.c_uint32),
        ("parent", ctypes.c_uint32),
        ("gpu_instance", ctypes.c_uint32),
        ("compute_instance", ctypes.c_uint32),
        ("is_unified", ctypes.c_uint32),
        ("capability", ctypes.c_uint32),
        ("uuid", ctypes.c_char * 48),
        ("name", ctypes.c_char * 96),
    )


class _Client(ctypes.Structure):
    _fields_ = (
        ("pid", ctypes.c_uint32),
        ("pretended", ctypes.c_uint32),
        ("listed", ctypes.c_uint8 * MAX_CARDS),
        ("used", ctypes.c_uint64 * MAX_CARDS),
        ("unlisted", ctypes.c_uint64 * MAX_CARDS),
        ("busy", ctypes.c_uint32 * MAX_CARDS),
        ("slices_set", ctypes.c_uint32),
        ("slices", ctypes.c_uint32 * 2 * MAX_SLICES),
    )


class _Machine(ctypes.Structure):
    _fields_ = (
        ("count", ctypes.c_uint32),
        ("clients_seen", ctypes.c_uint32),
        ("frees", ctypes.c_uint64),
        ("nvml_calls", ctypes.c_uint64),
        ("time_queries", ctypes.c_uint64),
        ("context_bytes", ctypes.c_uint64),
        ("module_bytes", ctypes.c_uint64),
        ("reserved_bytes", ctypes.c_uint64),
        ("channel_bytes", ctypes.c_uint64),
        ("has_device", ctypes.c_uint32),
        ("alloc_size", ctypes.c_uint32),
        ("status_offset", ctypes.c_uint32),
        ("video_class", ctypes.c_uint32),
        ("slicing", ctypes.c_uint32),
        ("tells_time", ctypes.c_uint32),
        ("device_folder", ctypes.c_char * 256),
        ("cards", _Card * MAX_CARDS),
        ("clients", _Client * MAX_CLIENTS),
    )


def _lock(file: BinaryIO, index: int, kind: int) -> bool:
    """Locks a client's byte, as card.c does. False if a live process holds it."""
    try:
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, 0, index, 1, 0))
    except BlockingIOError:
        return False
    return True


class SimulatedGpus:
    """A machine's GPUs, in a folder that the users of them must be able to reach.

    Card i has NVML index i, minor number i, and the same UUID in every such machine.
    Each context takes `context_mib` of its card, and each module that is loaded takes `module_mib`. NVML
    adds `reserved_mib` to each card's size, as the driver's own. With `channel_mib`, contexts open
    channels, for which each process takes that much beyond NVML's figure. `mig` lists the cards in MIG mode,
    and `unified` those whose memory stands for the host's.
    The simulator is compiled into the folder with `cc`, unless `built` is a folder that `build.build` filled.
    """

    def __init__(
        self,
        folder: str | Path,
        memory_mib: Sequence[int] = (16384,),
        *,
        context_mib: int = 0,
        module_mib: int = 0,
        reserved_mib: int = 0,
        channel_mib: int = 0,
        kernel: Kernel | None = None,
        unified: Collection[int] = (),
        names: Sequence[str] | None = None,
        mig: Collection[int] = (),
        cc: Sequence[str] = ("cc",),
        built: Path | None = None,
    ) -> None:
        self.folder = Path(folder).absolute()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.folder.chmod(0o755)
        self.memory_mib = list(memory_mib)
        self.uuids = [f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, str(i))}" for i in range(len(self.memory_mib))]
        self._install(cc, built)
        self.nvidia_smi, self.take_gpu_memory = (self.folder / name for name in build.PROGRAMS)
        self._path = self.folder / "cards"
        with self._path.open("w+b") as file:
            file.truncate(ctypes.sizeof(_Machine))
            self._machine = _Machine.from_buffer(mmap.mmap(file.fileno(), 0))
        self._path.chmod(0o666)
        self._machine.count = len(self.uuids)
        self._machine.context_bytes = context_mib * MIB
        self._machine.module_bytes = module_mib * MIB
        self._machine.reserved_bytes = reserved_mib * MIB
        self._machine.channel_bytes = channel_mib * MIB
        for field, value in (kernel or Kernel())._asdict().items():
            setattr(self._machine, field, value)
        self._cards = list(self._machine.cards)
        for i, card in enumerate(self._cards[: len(self.uuids)]):
            card.total, card.mig, card.uuid = self.memory_mib[i] * MIB, i in mig, self.uuids[i].encode()
            card.name = (names[i] if names else "Simulated GPU").encode()
            card.is_unified = i in unified

    def _install(self, cc: Sequence[str], built: Path | None) -> None:
        """The libraries find the cards beside themselves, so one variable is enough to use them."""
        if built is None:
            build.build(self.folder, cc)
        for name in (*build.LIBRARIES, *build.PROGRAMS):
            if built is not None:
                shutil.copy(built / name, self.folder)
            (self.folder / name).chmod(0o755)
        for name in build.LIBRARIES:
            (self.folder / Path(name).stem).symlink_to(name)

    def env(self) -> dict[str, str]:
        """The variables that make a process see these GPUs."""
        return {"LD_LIBRARY_PATH": str(self.folder)}

    def obey_device_cgroups(self, dev: Path) -> None:
        """From now on a process sees only the cards and instances whose files in `dev` it may open."""
        self._machine.device_folder = bytes(dev)

    def partition(self, gpu: int, instances: Sequence[Instance]) -> dict[str, int]:
        """Replaces a card's MIG instances; with none, MIG is off. Gives each one's number here, by UUID."""
        whole, numbers = self._cards[gpu], {}
        whole.mig = bool(instances)
        for card in self._cards:
            if card.parent == gpu + 1:
                card.total = card.parent = 0
        for instance in instances:
            number = next(i for i, card in enumerate(self._cards) if not card.total)
            card, name = self._cards[number], f"MIG-{uuid.uuid5(uuid.NAMESPACE_OID, repr((gpu, instance)))}"
            card.uuid, card.name = name.encode(), whole.name + f" MIG {instance.profile}".encode()
            card.parent, card.gpu_instance, card.compute_instance = gpu + 1, *instance[2:]
            card.capability = capability(gpu, *instance[2:])
            card.total, numbers[name] = instance.memory_mib * MIB, number
        return numbers

    def _holders(self, gpu: int) -> list[_Client]:
        with self._path.open("r+b") as file:
            return [
                client
                for i, client in enumerate(self._machine.clients[: self._machine.clients_seen])
                if (client.listed[gpu] or client.used[gpu])
                and (client.pretended or not _lock(file, i, fcntl.F_RDLCK))
            ]

    def processes(self, gpu: int = 0) -> dict[int, int]:
        """NVML's bytes by process id, for the live processes that have a context or memory on this card."""
        return {client.pid: client.used[gpu] - client.unlisted[gpu] for client in self._holders(gpu)}

    def slices(self, gpu: int = 0) -> dict[int, list[int]]:
        """The microseconds of each context's time slice, by process id. It takes `channel_mib`."""
        return {
            client.pid: [length for card, length in client.slices if length and card == gpu]
            for client in self._holders(gpu)
        }

    def slices_set(self, gpu: int = 0) -> int:
        """How often the kernel has taken a time slice from the card's live processes."""
        return sum(client.slices_set for client in self._holders(gpu))

    def set_slicing(self, how: str) -> None:
        """Time slices are taken; refused; or refused unless they are libcuda's own (only_usual).

        Under mps, libcuda sets none.
        """
        self._machine.slicing = SLICING.index(how)

    def set_busy(self, percentages: Mapping[int, int] | None, gpu: int = 0) -> None:
        """NVML reports these parts of the card's time, by process id. None, as at first: it reports none."""
        self._machine.tells_time = percentages is not None
        for client in self._holders(gpu):
            client.busy[gpu] = (percentages or {}).get(client.pid, 0)

    def used(self, gpu: int = 0) -> int:
        """The bytes that live processes hold now, managed memory and channels included."""
        return sum(client.used[gpu] for client in self._holders(gpu))

    def peak(self, gpu: int = 0) -> int:
        """The most bytes that were held at once, since `reset_peaks`."""
        return int(self._cards[gpu].peak)

    def reset_peaks(self, *gpus: int) -> None:
        """Of these cards, or of all."""
        for gpu in gpus or range(MAX_CARDS):
            self._cards[gpu].peak = self.used(gpu)

    @property
    def nvml_calls(self) -> int:
        """A count, over all processes, that rises with every NVML call."""
        return int(self._machine.nvml_calls)

    @property
    def time_queries(self) -> int:
        """How often NVML was asked for the processes' use of a card's time."""
        return int(self._machine.time_queries)

    def set_nvml_faults(self, *faults: str, gpu: int | None = None) -> None:
        """Replaces the faults of one card, or of all, in running processes too.

        hang: nvmlInit and calls about the card block until the fault is lifted. init: nvmlInit fails.
        use_unknown: usedGpuMemory is not available. lost: calls about the card give GPU_IS_LOST.
        host_pids: processes are listed under other ids, as an older driver lists those in a PID namespace.
        no_memory, no_minor, no_uuid: that call is not supported.
        """
        for card in self._cards if gpu is None else [self._cards[gpu]]:
            card.nvml_faults = sum(FAULTS[fault] for fault in set(faults))

    @contextlib.contextmanager
    def pretend(
        self, pid: int, mib: int, gpu: int = 0, lists: Collection[str] = ("compute",)
    ) -> Iterator[None]:
        """Meanwhile `pid` holds this memory, and is on these of NVML's lists: compute, graphics, mps."""
        client = self._claim(pid)
        client.used[gpu], client.listed[gpu] = mib * MIB, sum(LISTS[name] for name in lists)
        try:
            yield
        finally:
            client.used[gpu] = client.listed[gpu] = client.busy[gpu] = client.pid = client.pretended = 0

    def _claim(self, pid: int) -> _Client:
        machine = self._machine
        with self._path.open("r+b") as file:
            for i in range(machine.clients_seen, MAX_CLIENTS):
                client: _Client = machine.clients[i]
                if _lock(file, i, fcntl.F_WRLCK) and not client.pid:
                    client.pretended, client.pid = 1, pid
                    machine.clients_seen = max(machine.clients_seen, i + 1)
                    return client
        raise RuntimeError(f"the simulated GPUs have room for {MAX_CLIENTS} processes")
