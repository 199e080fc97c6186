"""What spank/stepd.c gives a policy process: its descriptors, and the facts of its step."""

from __future__ import annotations

from .. import option
from ..slurm.job import Step

# As in spank/plugin.h.
CARRIER = "SLURM_SPANK__SLURM_SPANK_OPTION_shardguard_shardguard"
INHERITED = "SLURM_SHARDGUARD_INHERITED"
INNER = "SLURM_SHARDGUARD_INNER"


def _flag(given: str, variables: dict[str, str], step: Step) -> str:
    """A typed flag, or else the twin, or else an inherited flag. Only a typed one can be bad."""
    if given and INHERITED not in variables:
        return given
    # Slurm 22.05 passes no option to a batch step under --export=NONE.
    carried = variables.get(CARRIER, "") if step.name == "batch" else ""
    # `srun --jobid` can take an inherited flag into another job.
    inherited = given if variables.get(INHERITED) == variables.get("SLURM_JOB_ID") else ""
    return next(filter(option.parse, (carried, variables.get(option.TWIN, ""), inherited)), "")


class Facts:
    def __init__(self, data: bytes, tasks_fd: int = -1, mailbox_fd: int = -1, node_fd: int = -1) -> None:
        """`data` has key=value strings, each ending in a NUL. spank/policy.h describes the descriptors."""
        self.tasks_fd, self.mailbox_fd, self.node_fd = tasks_fd, mailbox_fd, node_fd
        pairs = [fact.partition("=")[::2] for fact in data.decode("utf-8", "surrogateescape").split("\0")]
        facts = dict(pairs)
        self.step = Step(int(facts["job"]), facts["step"], int(facts["tasks"]))
        self.has_shards = facts["shards"] == "1"
        self.node, self.stepd = facts["node"], facts["stepd"]
        self.node_dir = f"{facts['state_dir']}/{self.node}"
        self.node_dir_errno = int(facts["node_dir_errno"])
        self.uid, self.gid, self.daemon_uid = int(facts["uid"]), int(facts["gid"]), int(facts["daemon_uid"])
        self.groups = [int(value) for key, value in pairs if key == "group"]
        self.words = [value for key, value in pairs if key == "word"]  # of the plugstack line
        # A few short ones of the job's, which are all that root sees of its environment.
        self.variables = dict(value.partition("=")[::2] for key, value in pairs if key == "variable")
        self.flag = _flag(facts["flag"], self.variables, self.step)
        self.request = option.parse(self.flag) or option.Request()
        self.timeout = int(facts["timeout_ms"]) / 1000
        self.is_of_task = "task_started_ms" in facts  # which has started this process, in place of the step's
        self._started = int(facts.get("task_started_ms", facts["started_ms"])) / 1000
        # Whether its srun made the job. One with --jobid does not set SLURM_SUBMIT_HOST.
        self.made_job = INNER not in self.variables and "SLURM_SUBMIT_HOST" in self.variables
        self.has_ended, self.has_faulted = "status" in facts, facts.get("faulted") == "1"
        self.status = int(facts.get("status", 0))  # as from wait(), of the first task that failed
        self.terminal = facts.get("terminal", "")  # a task has named it, so only the job's user may open it

    @property
    def may_grow(self) -> bool:
        return self.request.grow is not None and self.step.name == "batch" and self.status != 0

    def deadline(self, part: float) -> float:
        """The time.monotonic() at which that part of `timeout` has passed."""
        return self._started + part * self.timeout
