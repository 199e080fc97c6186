"""The node's agent, which keeps the inventory, the warm policy and the reader. supervisor.py starts it.

No launch depends on it. On a node without shards it writes the inventory and ends.
"""

from __future__ import annotations

import contextlib
import os
import select
import subprocess
import sys
import syslog
from pathlib import Path

from ..errors import SetupError, ShardguardError
from ..installation import Installation
from ..inventory.slurmd import Slurmd
from ..slurm.library import built_for
from ..slurm.site import Site
from ..state import launches
from . import warm
from .changes import Changes
from .keeper import Backoff, Keeper
from .notes import Notes
from .reader import Reader

LOOK_EVERY = 1.0  # seconds, as are the others
PATIENCE, LONG_PATIENCE = 10, 250  # that the supervisor is asked for, until the next heartbeat
TRIAL_TIMEOUT = 60.0
START = "import sys; sys.path.insert(0, sys.argv[1]); from shardguard.agent import agent"
NO_WARM_POLICY = "steps embed the interpreter, as the warm policy cannot start"


class Agent:
    def __init__(self, own: Installation, state_dir: str, slurmd: Slurmd, life: int) -> None:
        """`life` is the socket to the supervisor."""
        self._own = own
        self._state_dir = state_dir
        self._slurmd = slurmd
        self._life = life
        self._identity = self._tried = warm.identity(own)
        self._retry = Backoff()  # of an installation that did not load, perhaps as it was half copied
        self._keeper = Keeper(state_dir, slurmd, self._say)
        self._warm = warm.WarmPolicy(own)
        self._notes = Notes(self._say)
        self._reader = Reader()
        self._site: Site | None = None
        self._said: dict[str, str] = {}
        self._changes = Changes()
        self._folders: list[Path] = []  # those that decide which installation a step loads
        self._launches: dict[str, int] = {}

    def _say(self, topic: str, problem: object) -> None:
        if problem and self._said.get(topic) != str(problem):
            syslog.syslog(syslog.LOG_WARNING, f"node {self._slurmd.node or '?'}: {topic}: {problem}")
        self._said[topic] = str(problem)

    def _beat(self, patience: int) -> None:
        with contextlib.suppress(OSError):  # `run` sees that the supervisor has gone
            os.write(self._life, bytes([patience]))

    def _tend_warm_policy(self) -> None:
        try:
            if self._slurmd.node:
                node_dir = f"{self._state_dir}/{self._slurmd.node}"
                self._say("the warm policy starts again", self._warm.tend(node_dir))
        except (ShardguardError, OSError) as error:
            self._say(NO_WARM_POLICY, error)

    def _tend_notes(self) -> None:
        site = self._site
        with contextlib.suppress(ShardguardError):  # a broken line writes none
            if site and site.conf and site.conf.has_slurmdbd and site.settings().note:
                self._notes.tend(f"{self._state_dir}/{self._slurmd.node}")

    def _installed(self) -> Installation:
        """The one that the next step will load."""
        try:
            if self._site:
                self._site.reread()
            self._site = self._site or Site(None, LOOK_EVERY)
            lines = self._site.plugstack.lines
            files = [self._site.plugstack.path, *(Path(line.where.rpartition(":")[0]) for line in lines)]
            self._folders = [file.parent for file in files]
            named = self._site.installation()
            self._folders += [named.plugin.parent, named.library, named.library.parent]
        except (ShardguardError, OSError):
            return self._own
        return named if named.policy.exists() else self._own

    def _follow_installation(self) -> None:
        """Replaces this program by that of a new installation, once that one has been seen to load."""
        new = self._installed()
        identity = warm.identity(new)
        if identity != self._tried:
            self._tried = identity
            self._retry.after(0)
        if not self._retry.take() or identity in ("", self._identity):
            return
        self._beat(LONG_PATIENCE)
        try:
            python = built_for(new)["python"]
            command = [python, "-I", "-B", "-c", START, os.path.realpath(new.packages)]
            trial = subprocess.run(command, capture_output=True, errors="replace", timeout=TRIAL_TIMEOUT)
            if trial.returncode:
                raise SetupError(trial.stderr.strip().rpartition("\n")[2])
        except (ShardguardError, OSError, subprocess.TimeoutExpired) as error:
            self._say(f"cannot move to {new.prefix}", error)
            self._retry.later()
            return
        self.stop()
        os.dup2(self._life, 0)
        command[-2] += "; agent.main()"
        os.execv(python, [*command, *sys.argv[2:]])

    def _read_shared_files(self) -> None:
        """Only once something has happened: a file changed, a job came or went, or a step started."""
        earlier, self._launches = self._launches, launches.read(self._state_dir, self._slurmd.node)
        if self._changes.are_likely() or self._launches != earlier or self._retry.is_due():
            self._follow_installation()
            jobs = Path(self._state_dir, self._slurmd.node, "jobs")
            self._changes.watch({*self._folders, *self._keeper.follow_configuration(), jobs})

    def run(self) -> None:
        ready: list[int] = []
        while self._life not in ready:
            self._beat(PATIENCE)
            self._read_shared_files()
            if self._keeper.counts.take():
                self._beat(LONG_PATIENCE)
                self._keeper.count_shards()
                self._warm.stop()  # slurm.conf may have changed, which it reads only as it starts
            self._keeper.look(has_sizes=bool(ready))
            if self._keeper.is_needless():
                return
            self._tend_warm_policy()
            self._tend_notes()
            self._say("the cards are not read", self._reader.tend(self._state_dir, self._slurmd.node))
            sizes = self._keeper.cards.answers
            files = [self._life, sizes.fileno()] if sizes else [self._life]
            ready = select.select(files, [], [], LOOK_EVERY)[0]
        with contextlib.suppress(OSError):
            if os.read(self._life, 1):
                return
        self._say("the agent ends", "its supervisor has gone; restart slurmd")

    def stop(self) -> None:
        self._notes.stop()
        self._warm.stop()
        self._reader.cancel()
        self._keeper.cards.cancel()


def main() -> None:
    packages, state_dir, program, _, *arguments = sys.argv[1:]
    os.umask(0o022)
    syslog.openlog("shardguard", syslog.LOG_PID, syslog.LOG_DAEMON)
    life = os.dup(0)  # a child that held it would hide this process's end from the supervisor
    os.set_blocking(life, False)
    with open(os.devnull) as null:
        os.dup2(null.fileno(), 0)
    own = Installation(Path(packages).parents[2])
    agent = Agent(own, state_dir, Slurmd.started_as(program, arguments), life)
    agent.run()
    agent.stop()
