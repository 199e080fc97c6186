"""Real munged, slurmctld and slurmd, with all their files in one temporary folder."""

from __future__ import annotations

import contextlib
import json
import os
import pwd
import random
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

from ..errors import SetupError
from ..installation import Installation
from ..installer.recipe import PACKAGE, SOURCES
from ..installer.toolchain import hidden_from_users, run
from ..slurm import conf, listing
from . import config, supervisor

# What could lead a command to another cluster, or bring another job's state into this one.
FOREIGN = ("SLURM", "_SLURM", "SBATCH_", "SRUN_", "SALLOC_", "SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_")
FOREIGN_TO_JOBS = ("SHARDGUARD", "CUDA_VISIBLE_DEVICES")
LISTENING_CLIENTS = ("srun", "salloc", "sattach")
PIPED = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE, "errors": "surrogateescape"}
START_TIMEOUT = 30.0
FAILURES = ("fatal:", "initialization failed", "failed to load configs")
MOUNT_RUN = 'mount --no-mtab --bind "$0" /run && exec "$@"'


def find_program(name: str) -> str:
    found = shutil.which(name, path=os.environ.get("PATH", "") + ":/usr/local/sbin:/usr/sbin:/usr/bin")
    if not found:
        raise SetupError(
            f"the sandbox needs {name}; install slurmd slurmctld slurm-client munge on Debian or Ubuntu, "
            "or slurm slurm-slurmd slurm-slurmctld munge on EL or Fedora"
        )
    return found


def find_programs(auth: str = "munge") -> dict[str, str]:
    daemons = ("munged", "slurmctld", "slurmd") if auth == "munge" else ("slurmctld", "slurmd")
    return {name: find_program(name) for name in (*daemons, "sinfo", *LISTENING_CLIENTS)}


def temporary_root() -> str:
    """The usual one, if the users who run the sandbox's jobs can enter it and it suits a socket's path."""
    usual = tempfile.gettempdir()
    return usual if re.fullmatch(r"[\w/.-]{1,50}", usual) and not hidden_from_users(Path(usual)) else "/tmp"


def public_folder(prefix: str) -> Path:
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=temporary_root()))
    folder.chmod(0o755)
    return folder


def free_ports(count: int, held: contextlib.ExitStack | None = None) -> list[int]:
    """Below the range that the kernel hands out. No other sandbox gets them while `held` is open."""
    ports: list[int] = []
    for port in random.SystemRandom().sample(range(20000, 32000), 1000):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            ports.append(port)
            if held:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # a daemon may bind, but no probe
                held.enter_context(probe.dup())
        if len(ports) == count:
            return ports
    raise SetupError("the sandbox finds no free port on 127.0.0.1")


class Cluster:
    """Use it in a `with`. Under root, the daemons run as root and the jobs as `nobody`.

    `settings` are those of the plugstack line; None leaves the plugin out. `slurm_conf` replaces or adds
    settings of slurm.conf, and `daemon_env` adds to slurmd's environment.

    `auth` is "munge" or "slurm". With `configless`, slurmd fetches its files from the controller, so a change
    needs `scontrol reconfigure`. With either auth/slurm or configless mode, each daemon has its own /run,
    and commands run on the first node.

    `simulated_mib` are the sizes of simulated GPUs, which all nodes share. Jobs can then really ask for
    memory and be refused, and have `nvidia-smi` and `take-gpu-memory` on PATH.
    """

    def __init__(
        self,
        installation: Installation,
        settings: str | None = "",
        layouts: Sequence[config.Layout] = (config.TWO_A100,),
        slurm_conf: Mapping[str, str] | None = None,
        daemon_env: Mapping[str, str] | None = None,
        auth: str = "munge",
        configless: bool = False,
        simulated_mib: Sequence[int] = (),
    ) -> None:
        self._programs = find_programs(auth)
        major, minor, _ = listing.release(START_TIMEOUT, self._programs["slurmd"]).split(".")
        self.release = (int(major), int(minor))
        if auth == "slurm" and self.release < (23, 11):
            raise SetupError(f"auth/slurm needs Slurm 23.11 or later, and this is {major}.{minor}")
        self.installation = installation
        self.user = "nobody" if os.geteuid() == 0 else pwd.getpwuid(os.geteuid()).pw_name
        self.nodes = {f"n{number}": layout for number, layout in enumerate(layouts, 1)}
        self.slurm_conf = dict(slurm_conf or {})
        self.auth, self.configless = auth, configless
        self._has_private_run = auth != "munge" or configless
        self._daemon_env = dict(daemon_env or {})
        self._held = contextlib.ExitStack()
        self._ports = free_ports(1 + len(layouts), self._held)
        self._clients: set[subprocess.Popen[Any]] = set()

        self.folder = public_folder("shardguard-")
        self.etc, self.work, self.state_dir = self.folder / "etc", self.folder / "work", self.folder / "state"
        self.loopback = self.folder / "bin/sandbox_loopback.so"
        self._simulated = self.folder / "simulated" if simulated_mib else None
        self._supervisor = subprocess.Popen(
            [sys.executable, "-ESB", "-m", supervisor.__name__, self.folder],
            cwd=PACKAGE.parent,
            env={name: value for name, value in os.environ.items() if not name.startswith(FOREIGN)},
            stdin=PIPE,
            stdout=PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C in a sandbox's shell is not for the daemons
        )
        try:
            self._lay_out()
            simulator = [sys.executable, "-EsB", "-m", "simulator", f"--prebuilt={installation.simulator}"]
            run([*simulator, self.loopback.parent], "cannot make the sandbox", cwd=SOURCES)
            if self._simulated:
                sizes = ["--gpus", *map(str, simulated_mib)]
                run([*simulator, self._simulated, *sizes], "cannot simulate the GPUs", cwd=SOURCES)
            self.configure(settings)
        except BaseException:
            self.stop()
            raise

    def _write(self, name: str, text: str, mode: int = 0o644) -> None:
        draft = self.folder / f"{name}.new"
        draft.write_text(text, errors="surrogateescape")
        draft.chmod(mode)
        draft.replace(self.folder / name)

    def _lay_out(self) -> None:
        runs = [f"run/{daemon}" for daemon in ("slurmctld", *self.nodes)]
        for name in ("bin", "dev", "etc", "keys", "log", "munge", "spool", "work", "run", *runs):
            (self.folder / name).mkdir()
            (self.folder / name).chmod(0o1777 if name == "work" else 0o755)
        for number in range(config.STAND_INS):  # Slurm sets no GPU variables unless they are devices
            (self.folder / f"dev/nvidia{number}").symlink_to("/dev/null")
        preload = f"LD_PRELOAD={shlex.quote(str(self.loopback))}${{LD_PRELOAD+:$LD_PRELOAD}}"
        for name in LISTENING_CLIENTS:
            program = shlex.quote(self._programs[name])
            self._write(f"bin/{name}", f'#!/bin/sh\nexport {preload}\nexec {program} "$@"\n', 0o755)
        self._write("munge/key", os.urandom(64).hex(), 0o600)
        # Left to itself, slurmd would set up cgroup v2 on the machine.
        self._write("etc/cgroup.conf", f"CgroupPlugin={conf.idle_cgroup_plugin(self.release)}\n")
        self.write_slurm_conf()
        key = os.urandom(64).hex()
        # A configless node has the key with no slurm.conf beside it, and uses auth/slurm if it finds one.
        for name in ("etc", "keys") if self.auth == "slurm" else ():
            self._write(f"{name}/slurm.key", key, 0o600)
        for node in self.nodes:  # a configless slurmd uses munged's default socket for its first request
            (self.run_dir(node) / "munge").symlink_to(self.folder / "munge")
        (self.folder / "munge/munge.socket.2").symlink_to("socket")
        if wrapper := self._with_own_run("slurmctld"):
            run([*wrapper, "true"], "the sandbox needs mount namespaces for auth/slurm and configless mode")

    def _with_own_run(self, daemon: str, account: pwd.struct_passwd | None = None) -> list[str]:
        """The start of a command line whose program sees that daemon's /run. Root can choose an `account`.

        Under auth/slurm and in configless mode, Slurm uses fixed paths there, and the machine's must stay
        untouched. Daemons that shared one would hide faults: a client falls back to the controller's socket.
        """
        if not self._has_private_run:
            return []
        enter, drop = [], []
        if os.geteuid() != 0:
            enter = ["--user", "--map-current-user", "--keep-caps"]
            drop = ["--inh-caps=-all", "--ambient-caps=-all"]
        elif account:
            drop = [f"--reuid={account.pw_uid}", f"--regid={account.pw_gid}", "--clear-groups"]
        mount = ["sh", "-c", MOUNT_RUN, str(self.run_dir(daemon))]
        return ["unshare", *enter, "--mount", *mount, "setpriv", *drop, "--"]

    def run_dir(self, daemon: str = "n1") -> Path:
        """What that daemon sees as /run, under auth/slurm or in configless mode."""
        return self.folder / "run" / daemon

    def write_slurm_conf(self) -> None:
        """From `nodes` and `slurm_conf`. Running daemons take it up when they are reconfigured."""
        owner = pwd.getpwuid(os.geteuid()).pw_name
        self._write("etc/gres.conf", config.gres_conf(self.folder, self.nodes))
        changes = dict(config.AUTH_SLURM if self.auth == "slurm" else {})
        changes.update(config.CONFIGLESS if self.configless else {}, **self.slurm_conf)
        text = config.slurm_conf(self.folder, owner, self._ports, self.nodes, changes)
        self._write("etc/slurm.conf", text)

    def configure(self, settings: str | None) -> None:
        """Rewrites plugstack.conf, which every later step reads."""
        own_state = "" if "state_dir=" in (settings or "") else f"state_dir={self.state_dir} "
        line = "" if settings is None else self.installation.plugstack_line(own_state + settings)
        self._write("etc/plugstack.conf", line + "\n")

    def environment(self, user: str | None = None) -> dict[str, str]:
        """What a command needs in order to reach this cluster, and no other."""
        env = {k: v for k, v in os.environ.items() if not k.startswith(FOREIGN + FOREIGN_TO_JOBS)}
        # A folder that the job's user cannot enter would hide the programs that come after it.
        path = [part for part in env.get("PATH", os.defpath).split(":") if not hidden_from_users(Path(part))]
        slurm = os.path.dirname(self._programs["sinfo"])
        env["PATH"] = ":".join([f"{self.folder}/bin", str(self.installation.command.parent), *path, slurm])
        env["SLURM_CONF"] = "/run/slurm/conf/slurm.conf" if self.configless else f"{self.etc}/slurm.conf"
        env.update(HOME=str(self.work), PWD=str(self.work), USER=user or self.user, LOGNAME=user or self.user)
        env.pop("TMPDIR", None)
        for name in ("PATH", "LD_LIBRARY_PATH") if self._simulated else ():
            env[name] = ":".join(filter(None, (str(self._simulated), env.get(name))))
        return env

    def _spawn(self, name: str, command: list[str], extra: Mapping[str, str]) -> None:
        assert self._supervisor.stdin and self._supervisor.stdout
        own = {"LD_PRELOAD": str(self.loopback), "TMPDIR": str(self.work)}
        env = {**self.environment(), **own, **extra}
        wrapper = [] if name == "munged" else self._with_own_run(name)
        request = [[*wrapper, *command], env, f"{self.folder}/log/{name}.out"]
        print(json.dumps(request), file=self._supervisor.stdin, flush=True)
        if not self._supervisor.stdout.readline():
            raise SetupError(f"the sandbox cannot run {command[0]}")

    def slurmd_flags(self, node: str) -> list[str]:
        server = [f"--conf-server=127.0.0.1:{self._ports[0]}"] if self.configless else []
        return ["-D", "-N", node, *server]

    def start_daemon(self, name: str) -> None:
        """`name` is "slurmctld" or a node's. Returns once it listens."""
        port = self._ports[["slurmctld", *self.nodes].index(name)]
        if name == "slurmctld":
            self._spawn(name, [self._programs[name], "-D", "-i"], {"SLURM_CONF": f"{self.etc}/slurm.conf"})
        else:
            env = {"SLURM_CONF": f"{self.folder}/keys/slurm.conf"} if self.configless else {}
            self._spawn(name, [self._programs["slurmd"], *self.slurmd_flags(name)], env | self._daemon_env)
        # Connecting to find out would put an error in the daemon's log.
        listening = f" 0100007F:{port:04X} 00000000:0000 0A "
        self._await(name, lambda: listening in Path("/proc/net/tcp").read_text())

    def _await(self, name: str, ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + START_TIMEOUT
        while not ready():
            output = (self.folder / f"log/{name}.out").read_text(errors="replace")
            if time.monotonic() > deadline or any(failure in output for failure in FAILURES):
                raise SetupError(f"the sandbox's {name} did not start:\n{output[-2000:].strip()}")
            time.sleep(0.01)

    def _all_idle(self) -> bool:
        states = self.run("sinfo", "-h", "-N", "-p", "gpu", "-o", "%t %E", user="root").stdout.splitlines()
        for state in states:
            if state.startswith(("drain", "inval")):
                raise SetupError(f"Slurm does not accept the sandbox's GPU layout: {state}")
        return [state.split()[0] for state in states] == ["idle"] * len(self.nodes)

    def _start_munged(self) -> None:
        munge = self.folder / "munge"
        files = [f"--{name}-file={munge}/{name}" for name in ("key", "pid", "seed", "log")]
        self._spawn("munged", [self._programs["munged"], "-F", "-f", f"--socket={munge}/socket", *files], {})
        self._await("munged", (munge / "pid").exists)

    def __enter__(self) -> Cluster:
        try:
            if self.auth == "munge":
                self._start_munged()
            for name in ("slurmctld", *self.nodes):
                self.start_daemon(name)
            self._await("slurmctld", self._all_idle)
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def pid(self, name: str) -> int:
        """That of "slurmctld" or of a node's slurmd."""
        return int((self.folder / f"spool/{name}.pid").read_text())

    def processes(self) -> list[int]:
        """The daemons, and all that they have started."""
        return supervisor.descendants(self._supervisor.pid)

    def log(self, name: str = "n1") -> str:
        return (self.folder / f"log/{name}.log").read_text(errors="replace")

    def popen(
        self,
        *command: str | Path,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        **options: Any,
    ) -> subprocess.Popen[str]:
        """Starts a command in `work`, with `env` added and its output piped. Root can choose a `user`."""
        account = pwd.getpwnam(user or self.user) if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())
        if self._has_private_run:
            command = (*self._with_own_run("n1", account), *command)
        elif account.pw_uid != os.geteuid():
            options.update(user=account.pw_uid, group=account.pw_gid, extra_groups=[])
        options = {**PIPED, "cwd": self.work, "start_new_session": True, **options}
        env = {**self.environment(account.pw_name), **(env or {})}
        process = subprocess.Popen(command, env=env, **options)
        self._clients.add(process)
        return process

    def run(
        self, *command: str | Path, timeout: float = 120, **options: Any
    ) -> subprocess.CompletedProcess[str]:
        """Like `popen`, but waits."""
        process = self.popen(*command, **options)
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        finally:
            self._end(process)
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def _end(self, client: subprocess.Popen[Any]) -> None:
        self._clients.discard(client)
        if client.poll() is None:
            supervisor.kill([client.pid, *supervisor.descendants(client.pid)])
            client.wait()

    def stop(self) -> None:
        """Ends every process of the sandbox, and removes its folder."""
        for client in list(self._clients):
            self._end(client)
        if self._supervisor.returncode is None:
            self._supervisor.communicate()
        self._held.close()
