"""The node's GPUs and their shard counts, from `slurmd -G`."""

from __future__ import annotations

import getopt
import glob
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

from ..errors import SlurmError
from ..text import quote
from . import store
from .device import Device

# Gres Name=shard Type=a100 Count=4 Index=2 ID=3518875764 File=/dev/nvidia2 Links=(null) Flags=HAS_FILE
LINE = re.compile(r"Gres Name=(gpu|shard) Type=(\S*) Count=(\d{1,18}) (?:Index=\S+ )?ID=\d+(?: File=(\S+))?")
RANGE = re.compile(r"([^\[]*)\[([\d,-]+)\]")
INCLUDE = re.compile(r"^[ \t]*include[ \t]+([^\s#]+)", re.IGNORECASE | re.MULTILINE)
MOST_GPUS = 1024


def _files(text: str) -> list[str]:
    """'/dev/nvidia[0,2-3]' is three files. A MIG instance's 'card,cap,cap' is one device."""
    ranged = RANGE.fullmatch(text)
    if not ranged:
        return [text]
    files: list[str] = []
    for first, _, last in (span.partition("-") for span in ranged[2].split(",")):
        if not (0 < len(first) < 5 and len(last) < 5 and (last or first).isdigit()) or len(files) > MOST_GPUS:
            raise SlurmError(f"cannot read the device files {quote(text)} that slurmd -G lists")
        files += [f"{ranged[1]}{n:0{len(first)}d}" for n in range(int(first), int(last or first) + 1)]
    return files


def parse(output: str) -> list[Device]:
    """The order of the lines is that of Slurm's GPU indices. Their own `Index=` is the file's number."""
    gpus: dict[str, Device] = {}
    shard_order: list[str] = []
    for name, gpu_type, count, text in LINE.findall(output):
        files = _files(text) if text else []
        for position, file in enumerate(files):
            device = gpus.setdefault(file, Device(0, "", file.split(",")[-1], "nvidia-cap" in file))
            if gpu_type != "(null)" and not (name == "shard" and device.type):
                device.type = gpu_type
            if name == "shard":
                device.shards = (int(count) + position) // len(files)
                shard_order.append(file)
    return [gpus[file] for file in (shard_order if len(shard_order) == len(gpus) else gpus)]


def sees_every_gpu() -> bool:
    """False inside a device cgroup, where AutoDetect would spread the node's shards over too few GPUs."""
    return all(os.access(path, os.R_OK) for path in glob.glob("/dev/nvidia[0-9]*"))


class Slurmd:
    """How to run this node's slurmd."""

    def __init__(self, program: str, node: str, extra: tuple[str, ...] = ()) -> None:
        self.program = program.removesuffix(" (deleted)")  # as /proc has it after an upgrade
        self.node = node
        self.extra = extra
        self.conf = Path(os.environ.get("SLURM_CONF", "/etc/slurm/slurm.conf"))

    @classmethod
    def beside(cls, stepd: str, node: str) -> Slurmd:
        return cls(os.path.join(os.path.dirname(stepd), "slurmd"), node)

    @classmethod
    def started_as(cls, program: str, node: str, arguments: list[str]) -> Slurmd:
        """Keeps the running daemon's `-N`, and a dynamic node's `-Z --conf`."""
        extra: list[str] = []
        rest = list(arguments)
        while rest:
            word = rest.pop(0)
            takes_value = word == "--conf" or re.fullmatch(r"-[bcCDGhMsvVZ]*[dfLnN]", word)
            try:
                words = [word, rest.pop(0)] if takes_value and rest else [word]
                flags = dict(getopt.gnu_getopt(words, "bcCd:Df:GhL:Mn:N:svVZ", ["conf="])[0])
            except getopt.GetoptError:
                continue  # a flag that has no bearing on the GPUs
            node = flags.get("-N", node)
            extra += ["-Z"] if "-Z" in flags else []
            extra += ["--conf", flags["--conf"]] if "--conf" in flags else []
        return cls(program, node, tuple(extra) if "-Z" in extra else ())

    def stamps(self) -> dict[str, str]:
        """The state of the files that decide the answer."""
        stamps: dict[str, str] = {}
        waiting = [self.conf, self.conf.with_name("gres.conf")]
        for path in waiting:
            if str(path) not in stamps:
                stamps[str(path)] = store.stamp(str(path))
                text = path.read_text(errors="replace") if os.access(path, os.R_OK) and path.is_file() else ""
                waiting += [Path(os.path.normpath(self.conf.parent / name)) for name in INCLUDE.findall(text)]
        return stamps

    def devices(self, timeout: float) -> list[Device]:
        deadline = time.monotonic() + timeout
        failure = ""
        # Given the site's cgroup.conf, a second slurmd would set up cgroup v2 and move into the daemon's
        # scope. The v1 plugin does nothing until it is used; "disabled" exists only in newer releases.
        for cgroups in ("cgroup/v1", "disabled"):
            try:
                result = self._run(cgroups, deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                raise SlurmError("slurmd -G did not finish in time") from None
            except OSError as error:
                raise SlurmError(f"slurmd -G cannot run: {error}") from None
            if result.returncode == 0:
                return parse(result.stdout)
            failure = failure or (result.stdout.strip().splitlines() or [""])[-1]
        raise SlurmError(f"slurmd -G failed: {quote(failure.partition('fatal: ')[2] or failure)}")

    def _run(self, cgroups: str, timeout: float) -> subprocess.CompletedProcess[str]:
        with tempfile.TemporaryDirectory(prefix="shardguard-gres-") as folder:
            for entry in self.conf.parent.iterdir():
                if entry.name != "cgroup.conf":
                    Path(folder, entry.name).symlink_to(entry.absolute())
            Path(folder, "cgroup.conf").write_text(f"CgroupPlugin={cgroups}\n")
            conf = os.path.join(folder, self.conf.name)
            # A reconfigured slurmd has variables that would make this one take itself for its successor.
            env = {name: value for name, value in os.environ.items() if not name.startswith("SLURM")}
            return subprocess.run(
                ["slurmd", "-G", "-v", "-f", conf, "-N", self.node, "-L", "/dev/null", *self.extra],
                executable=self.program,  # Debian's is slurmd-wlm, and under that name it lists nothing
                env={**env, "SLURM_CONF": conf},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                timeout=max(timeout, 0),
            )
