"""What the tests read from a task, and tasks that they talk to."""

import subprocess
from urllib.parse import unquote

from tests.helpers.clusters import PYTHON, parse_env
from tests.site.compat.comparing import Words, portable

# Where the release leaves one of these unset, as after an opt-out, it must stay unset.
VARIABLES = """
    SHARDGUARD_FRACTION SHARDGUARD_LIMIT_MB SHARDGUARD_PLAN SHARDGUARD_LEDGER SHARDGUARD_WROTE
    PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF PYTORCH_HIP_ALLOC_CONF TF_FORCE_GPU_ALLOW_GROWTH
    XLA_PYTHON_CLIENT_MEM_FRACTION XLA_CLIENT_MEM_FRACTION XLA_PYTHON_CLIENT_PREALLOCATE
    CUPY_GPU_MEMORY_LIMIT JULIA_CUDA_HARD_MEMORY_LIMIT FLAGS_gpu_memory_limit_mb PYTHONPATH LD_PRELOAD
""".split()
# Internal. An opt-out needs neither of the first two, and the last has a copy of the plan.
UNCOMPARED = ("SHARDGUARD_WAS_PYTHONPATH", "SHARDGUARD_WAS_LD_PRELOAD", "APPTAINERENV_SHARDGUARD_CARRIED")
WORDS = ("SHARDGUARD_PLAN", "SHARDGUARD_WROTE", "SLURM_SHARDGUARD_DECISION")


def with_words(env):
    def as_compared(word):
        """The copy of the plan is compared as the plan is, to which words may be added."""
        return (
            "SHARDGUARD_PLAN=same"
            if unquote(word) == f"SHARDGUARD_PLAN={env.get('SHARDGUARD_PLAN')}"
            else word
        )

    if wrote := env.get("SHARDGUARD_WROTE"):  # the order of its words means nothing
        words = [word for word in wrote.split() if not word.startswith(UNCOMPARED)]
        env = {**env, "SHARDGUARD_WROTE": " ".join(sorted(map(as_compared, words)))}
    env = {name: value for name, value in env.items() if name not in UNCOMPARED}
    return {name: Words(value) if value and name in WORDS else value for name, value in env.items()}


def variables(cluster, output):
    """From `env -0`, without Slurm's own variables, which hold ports, times and process ids."""
    env = parse_env(portable(cluster, output))
    kept = {name: value for name, value in env.items() if "SLURM" not in name or "SHARDGUARD" in name}
    return with_words({**dict.fromkeys(VARIABLES), **kept}) if env else None


class Task:
    """One of programs/, as a step that answers each line with a line."""

    def __init__(self, cluster, flags, program, *arguments):
        command = ["srun", "--unbuffered", *flags, PYTHON, "-B", program, *arguments]
        self._srun = cluster.popen(*command, stdin=subprocess.PIPE)
        self.pid = int(self._answer())

    def _answer(self):
        return self._srun.stdout.readline().strip() or f"no answer: {self._srun.stderr.read()}"

    def ask(self, line):
        print(line, file=self._srun.stdin, flush=True)
        return self._answer()

    def end(self):
        """Gives its standard error."""
        return self._srun.communicate(timeout=60)[1]
