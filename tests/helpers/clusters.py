"""The sandbox, with what tests and benchmarks need beyond it."""

import collections
import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

from shardguard.agent import reader, warm
from shardguard.installation import Installation
from shardguard.inventory import inventory
from shardguard.sandbox.cluster import Cluster, public_folder
from shardguard.sandbox.config import TWO_A100, Layout
from shardguard.state import account, launches
from tests.helpers.cache import cache_dir

CHECKOUT = Path(__file__).parents[2]
PYTHON = "/usr/bin/python3"  # for what jobs run: their user may not be able to read the tests' own
OTHER_USER = "daemon"  # under root; the first is nobody
# Among the variables of `env`, this tells the library not to carry the layers into the program.
ESCAPE = "SHARDGUARD_WROTE="
# `make test SUITE=embedded` sets this, and every cluster's steps then embed the interpreter.
EMBEDDED = bool(os.environ.get("SHARDGUARD_TEST_EMBEDDED"))
# srun returns before its job has left the node, so by chance the next one has to wait, and says so.
QUEUED = re.compile(r"^srun: job \d+ (queued and waiting for|has been allocated) resources\n", re.M)


def make_install(*variables, **options):
    command = ["make", "-s", "install", f"BUILD={cache_dir('build')}", "STRICT=1", *variables]
    return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, **options)


def install_checkout():
    prefix = public_folder("shardguard-prefix-")
    result = make_install(f"PREFIX={prefix}")
    if result.returncode:
        prefix.rmdir()
        sys.exit(result.stdout + result.stderr)
    return Installation(prefix)


def compiled(source, library):
    command = ["cc", "-shared", "-fPIC", f'-DFOLDER="{library.parent}"', "-o", library, "-xc", "-", "-ldl"]
    subprocess.run(command, input=source, text=True, check=True)
    return library


def wait_for(condition, timeout=30):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout} s"
        time.sleep(0.02)
    return value


def parse_env(output):
    """What `env -0` printed."""
    return dict(entry.split("=", 1) for entry in output.split("\0") if "=" in entry)


class TestCluster(Cluster):
    """With simulated `gpus`, slurmd and the jobs see them, and it waits for their sizes.

    It also waits for each agent's warm policy, or with `embedded` keeps that out of every step's reach.
    """

    __test__ = False

    def __init__(
        self,
        installation,
        settings="",
        gpus=None,
        layouts=None,
        daemon_env=None,
        embedded=EMBEDDED,
        **options,
    ):
        self.embedded = embedded
        self._has_agent = "state_dir=" not in (settings or "") and installation.warm_policy.exists()
        self.gpus, self._gpu_env = gpus, gpus.env() if gpus else {}
        self._has_plugin = settings is not None
        layouts = layouts or [Layout.of([("a100", 4)] * len(gpus.uuids)) if gpus else TWO_A100]
        daemon_env = {**self._gpu_env, **(daemon_env or {})}
        super().__init__(installation, settings, layouts, daemon_env=daemon_env, **options)

    def environment(self, user=None):
        env = None
        while env is None:
            with contextlib.suppress(
                KeyError
            ):  # between tests, pytest removes a variable under other threads
                env = super().environment(user)
        ours = ("PYTHON", "PYTORCH_", "XLA_", "CUPY_", "TF_", "JULIA_", "FLAGS_", "LD_PRELOAD")
        return {**{k: v for k, v in env.items() if not k.startswith(ours)}, **self._gpu_env}

    def __enter__(self):
        for node in self.nodes if self.embedded else ():
            for folder in (self.state_dir, self.state_dir / node, self.state_dir / node / warm.SOCKET):
                folder.mkdir(exist_ok=True)  # the agent cannot replace a folder by its socket
                folder.chmod(0o755)
        super().__enter__()
        try:
            if self.gpus and self._has_plugin:
                wait_for(
                    lambda: all(
                        any(gpu.uuid or gpu.memory for gpu in self.devices(node)) for node in self.nodes
                    )
                )
            if self._has_plugin and self._has_agent:
                self.wait_for_agents()
        except BaseException:
            self.stop()
            raise
        return self

    def is_warm(self, node="n1"):
        """Whether the node's agent would take a step of `installation` now."""
        with contextlib.suppress(OSError):
            return warm.serves(f"{self.state_dir}/{node}", 1) == warm.identity(self.installation)

    def wait_for_agents(self):
        sharded = [node for node, layout in self.nodes.items() if "shard" in layout.gres]
        wait_for(lambda: self.embedded or all(map(self.is_warm, sharded)))

    def agent(self):
        """The ids of a lone node's agent, its warm policy and the waiting child, once all are idle."""

        def find():
            agents = list({*self.running("agent.main()")} - {*self.named(reader.NAME)})
            warm_ones = self.named("shardguard-warm")
            if len(agents) == 1 and len(warm_ones) == 2:
                for parent, child in (warm_ones, warm_ones[::-1]):
                    if child in self.running(f"PPid:\t{parent}\n", "status"):
                        return {"agent": agents[0], "warm": parent, "child": child}

        return wait_for(find)

    @contextlib.contextmanager
    def agent_stopped(self, parts="agent warm child"):
        pids = [pid for part, pid in self.agent().items() if part in parts.split()]
        try:
            for pid in pids:
                os.kill(pid, signal.SIGSTOP)
            yield
        finally:
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)

    def kill_reader(self):
        """With its helpers. The agent starts another some seconds later."""
        for pid in self.named(reader.NAME):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def launches(self, node="n1"):
        """The node's counters, as a Counter: subtracting an earlier one leaves what has happened since."""
        counts = launches.read(str(self.state_dir), node)
        return collections.Counter({name: n for name, n in counts.items() if name not in launches.ENDS})

    def ends(self, node="n1"):
        """The same for the jobs that have ended."""
        counts = launches.read(str(self.state_dir), node)
        return collections.Counter({name: n for name, n in counts.items() if name in launches.ENDS})

    def requests(self):
        """How often the controller has been asked about one job, and for the whole queue."""
        report = self.run("sdiag", user="root").stdout
        counts = dict(re.findall(r"(REQUEST_JOB_\w*INFO\w*) +\( *\d+\) count:(\d+)", report))
        return int(counts.pop("REQUEST_JOB_INFO_SINGLE", 0)), sum(map(int, counts.values()))

    def devices(self, node="n1"):
        kept = inventory.load(str(self.state_dir), node)
        return kept.devices if kept else []

    def run(self, *command, **options):
        """stderr is left without srun's two lines about a wait in the queue. `popen` keeps them."""
        result = super().run(*command, **options)
        result.stderr = result.stderr and QUEUED.sub("", result.stderr)
        return result

    def srun(self, *arguments, **options):
        """Runs a step of one task. The result's `env` is the environment that the task was started with.

        That is the kernel's copy. A program's own lacks the layers' entries, which the library hides.
        """
        result = self.run("srun", "--quiet", *arguments, "/bin/cat", "/proc/self/environ", **options)
        assert result.returncode == 0, result.stderr
        result.env = parse_env(result.stdout)
        return result

    def sbatch(self, script, *arguments, **options):
        """Runs a batch script to its end, and gives its output. `sbatch --wait` would take seconds."""
        name = f"job-{time.monotonic_ns()}"
        path, output = self.work / f"{name}.sh", self.work / f"{name}.out"
        path.write_text(f"#!/bin/bash\n{script}\n")
        path.chmod(0o755)
        submitted = self.run("sbatch", "-o", output, "--open-mode=append", *arguments, path, **options)
        assert submitted.returncode == 0, submitted.stderr
        self.wait_until_empty(f"--name={path.name}")
        return output.read_text(errors="surrogateescape")

    def wait_until_empty(self, *selection):
        wait_for(lambda: not self.run("squeue", "-h", *selection, user="root").stdout, timeout=60)

    def hold(self, *arguments, **options):
        """Starts a job that keeps its allocation until it is cancelled, and gives its id."""
        submit = ["sbatch", "--parsable", "-o", "/dev/null", *arguments, "--wrap", "exec sleep 600"]
        job = self.run(*submit, **options).stdout.strip()
        wait_for(lambda: self.run("squeue", "-h", "-j", job, "-o", "%t", user="root").stdout.strip() == "R")
        return job

    def cancel(self, *jobs):
        for job in jobs:
            self.run("scancel", job, user="root")
            self.wait_until_empty("-j", job)

    def running(self, text, where="cmdline"):
        """The cluster's processes that have `text` in their command line, or in another file of /proc."""
        found = []
        for pid in self.processes():
            with contextlib.suppress(OSError):
                found += [pid] if text.encode() in Path(f"/proc/{pid}/{where}").read_bytes() else []
        return found

    def named(self, name):
        return self.running(f"Name:\t{name}\n", "status")

    def the_one_named(self, name):
        """Waits until there is just one: a forked child has its parent's name for a moment."""
        return wait_for(lambda: len(found := self.named(name)) == 1 and found)[0]

    def stop_daemon(self, name, how=signal.SIGTERM):
        pid = self.pid(name)
        os.kill(pid, how)
        wait_for(lambda: pid not in self.processes())

    def wait_for_nodes(self):
        """A restarted controller knows no GPUs until each node has registered again."""

        def registered():
            nodes = self.run("scontrol", "show", "nodes", user="root").stdout
            return nodes.count("SlurmdStartTime=2") == len(self.nodes)

        wait_for(registered, timeout=150)  # if its first request fails, it asks again after 100 s

    def _own_lines(self, node):
        return [
            line.split("shardguard: ", 1)[1] for line in self.log(node).split("\n") if "shardguard: " in line
        ]

    def logged(self, node="n1"):
        """shardguard's lines in slurmd's log, but for the accounts."""
        return [line for line in self._own_lines(node) if not account.decode(line)]

    def accounts(self, node="n1"):
        """Those in slurmd's log, oldest first."""
        return list(filter(None, map(account.decode, self._own_lines(node))))

    def drained(self):
        """The reasons for which nodes are drained or down."""
        return self.run("sinfo", "-h", "-R", user="root").stdout.splitlines()
