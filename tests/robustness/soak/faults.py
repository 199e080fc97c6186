"""What goes wrong during the soak, one fault at a time."""

import collections
import contextlib
import math
import os
import random
import re
import shutil
import signal
import time

from tests.helpers.clusters import make_install

PAUSE = (2, 12)  # seconds between two faults
# Slurm 26.05's slurmd closes the connections that it has not begun to serve when it stops, with or without
# the plugin, and srun does not try again. These are the errors that srun then gives.
DROPPED = re.compile(
    r"^srun: error: Task launch for StepId=\S+ failed on node (\w+): "
    r"(?:Connection reset by peer|Zero Bytes were transmitted or received|Unexpected missing socket error)$",
    re.MULTILINE,
)


class Faults:
    def __init__(self, cluster, seed):
        self._cluster, self._chance = cluster, random.Random(seed)
        self.counts = collections.Counter()
        self._stops = []  # of slurmd: [node, from, until]

    def dropped_steps(self, output, began, ended):
        """How many steps in `output` were dropped by a slurmd that was stopping between those two times."""
        if self._cluster.release < (26, 5):
            return 0
        stopping = {node for node, start, end in self._stops if start <= ended and began <= end}
        return sum(node in stopping for node in DROPPED.findall(output))

    def _agent_part(self):
        found = self._cluster.running("agent.main()") + self._cluster.named("shardguard-warm")
        return sorted(found)[int(self._chance.random() * len(found))] if found else None

    def _freeze(self, pid, longest):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP)
            time.sleep(self._chance.uniform(0.2, longest))
            os.kill(pid, signal.SIGCONT)

    def agent_killed(self):
        if pid := self._agent_part():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return pid

    def agent_stopped(self):
        if pid := self._agent_part():
            self._freeze(pid, 12)
        return pid

    def controller_frozen(self):
        self._freeze(self._cluster.pid("slurmctld"), 4)
        return True

    def slurmd_restarted(self):
        node = self._chance.choice(list(self._cluster.nodes))
        stop = [node, time.time(), math.inf]
        self._stops.append(stop)
        self._cluster.stop_daemon(node)
        stop[2] = time.time()
        self._cluster.start_daemon(node)
        return True

    def state_dir_emptied(self):
        for folder in self._cluster.state_dir.iterdir():
            shutil.rmtree(folder, ignore_errors=True)
        return True

    def installation_replaced(self):
        result = make_install(f"PREFIX={self._cluster.installation.prefix}")
        assert result.returncode == 0, result.stderr
        return True

    def inject_until(self, ended):
        kinds = [self.agent_killed, self.agent_stopped, self.controller_frozen, self.slurmd_restarted]
        kinds += [self.state_dir_emptied, self.installation_replaced]
        while True:
            for fault in self._chance.sample(kinds, len(kinds)):
                if ended.wait(self._chance.uniform(*PAUSE)):
                    return
                print(time.strftime("%T"), fault.__name__, flush=True)
                self.counts[fault.__name__] += bool(fault())
