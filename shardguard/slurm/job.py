"""A job and a step, as plain values."""

from __future__ import annotations


class Job:
    """The controller's record of a job, as seen from one node. Users cannot forge it."""

    def __init__(
        self,
        id: int,
        uid: int,
        user: str,
        account: str,
        qos: str,
        partition: str,
        name: str,
        detail: str,
        suspended: bool = False,
        restarts: int = 0,
        sluid: int = 0,
        resized: bool = False,
        uniform: bool = False,
        nodes: int = 0,
        component: int | None = None,
        has_script: bool = False,
        start: int = 0,
    ) -> None:
        self.id = id
        self.uid = uid
        self.user = user
        self.account = account
        self.qos = qos
        self.partition = partition
        self.name = name
        self.detail = detail  # its GRES on this node; see `gres.job_shards`
        self.suspended = suspended  # Slurm cannot notify a suspended job
        self.restarts = restarts  # a requeued job keeps its id
        self.sluid = sluid  # names the job's cgroup from Slurm 26.05 on
        self.resized = resized  # if so, `detail` may name the GPUs of a node that the job has given up
        self.uniform = uniform  # whether each of its nodes is known to have the same `detail`
        self.nodes = nodes  # how many it has; 0 where unknown
        self.component = component  # its place in a heterogeneous job
        self.has_script = has_script  # of a heterogeneous job, only the first component runs it
        self.start = start  # the time that tells this run from the job's others; 0 where unknown

    @property
    def lacks_user_name(self) -> bool:
        return self.user == str(self.uid)

    def following(self, earlier: Job | None) -> Job:
        """This record, mended by an earlier one of the same run. A node keeps its GPUs when a job shrinks."""
        if self.resized and earlier and not earlier.resized and earlier.restarts == self.restarts:
            self.detail, self.resized = earlier.detail, False
        return self


class Step:
    def __init__(self, job_id: int, name: str, tasks: int) -> None:
        self.job_id = job_id
        self.name = name  # a number, "batch" or "interactive"
        self.tasks = tasks  # on this node

    @property
    def is_whole_job(self) -> bool:
        """Batch and interactive steps hold all that the job has on their node."""
        return self.name in ("batch", "interactive")
