"""A job as the plugin would set it up, without Slurm: a plan, a ledger and the library."""

from shardguard.plan import Gpu, Plan
from shardguard.state import ledger
from tests.guard.probe import MIB, Probe

ROOM = 1024 - 128  # the MiB that the `job` fixture leaves to a process that is alone on the first GPU
CHANNELS = 10  # the MiB that a process pays for them, beyond NVML's figure


class Job:
    """`shares` are the plan's GPUs. `driver_env` makes a process find the driver."""

    def __init__(self, folder, toolchain, shares, headroom_mib, driver_env, view=False):
        self.toolchain, self.shares, self.headroom_mib = toolchain, shares, headroom_mib
        self.view, self.reserve_mib, self.slices = view, 0, ()
        self.ledger = folder / "job" / "ledger"
        self.ledger.parent.mkdir()
        self.ledger.touch(0o600)
        self._library, self.driver_env = toolchain.library(), driver_env
        self._programs, self._probes = {}, []

    def env(self, step="0", shares=None, **changes):
        """The variables of one of its tasks. A change to None unsets."""
        plan = Plan(step, self.headroom_mib * MIB, False, shares or self.shares)
        plan = plan.changed(view=self.view, reserve=self.reserve_mib * MIB, slices=self.slices)
        env = {
            **self.driver_env,
            "LD_PRELOAD": self._library,
            "SHARDGUARD_PLAN": plan.encode(),
            "SHARDGUARD_LEDGER": self.ledger,
            **changes,
        }
        return {name: str(value) for name, value in env.items() if value is not None}

    def process(self, route="cuGetProcAddress", options=None, **settings):
        """A process that has not yet touched the driver."""
        linked = route == "linked"
        if linked not in self._programs:
            self._programs[linked] = self.toolchain.probe(linked)
        argv, env = self.toolchain.launch(self._programs[linked], self.env(**settings))
        self._probes.append(Probe(argv, env, route, **options or {}))
        return self._probes[-1]

    def start(self, device=0, **settings):
        """A process with a context."""
        return self.process(**settings).start(device)

    def held_mib(self):
        """What the ledger has for all GPUs, ended processes included until another has noticed."""
        words = memoryview(self.ledger.read_bytes() or bytes(8)).cast("Q")
        slots = range(ledger.FIRST_SLOT, ledger.FIRST_SLOT + 4 * words[0], 4)
        return sum(words[slot + 3] for slot in slots if words[slot] % 2) / MIB

    def forget(self, probe):
        self._probes.remove(probe)
        return probe.close()

    def end(self):
        """Ends its processes. Whatever else they wrote than shardguard's own lines is a sanitizer's."""
        messages = [line for probe in list(self._probes) for line in self.forget(probe)]
        assert all(line.startswith("shardguard: ") for line in messages), "\n".join(messages)


def share(id="0", uuid="", memory_mib=0, total=4, job=1, step=None, procs=1):
    return Gpu(id, uuid, memory_mib * MIB, total, job, step or job, procs)
