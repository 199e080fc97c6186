"""A job and a step, as plain values."""

from __future__ import annotations

from ..fields import Fields


class Job(Fields):
    """The controller's record of a job, as seen from one node. Users cannot forge it."""

    id: int
    uid: int
    user: str
    account: str
    qos: str
    partition: str
    name: str
    detail: str  # its GRES on this node; see `gres.job_shards`
    suspended: bool = False  # Slurm cannot notify a suspended job
    restarts: int = 0  # a requeued job keeps its id
    sluid: int = 0  # names the job's cgroup from Slurm 26.05 on
    resized: bool = False  # if so, `detail` may name the GPUs of a node that the job has given up
    uniform: bool = False  # whether each of its nodes is known to have the same `detail`
    nodes: int = 0  # how many it has; 0 where unknown
    component: int | None = None  # its place in a heterogeneous job
    has_script: bool = False  # of a heterogeneous job, only the first component runs it
    start: int = 0  # the time that tells this run from the job's others; 0 where unknown

    @property
    def lacks_user_name(self) -> bool:
        return self.user == str(self.uid)

    def following(self, earlier: Job | None) -> Job:
        """This record, mended by an earlier one of the same run. A node keeps its GPUs when a job shrinks."""
        if self.resized and earlier and not earlier.resized and earlier.restarts == self.restarts:
            self.detail, self.resized = earlier.detail, False
        return self


class Step(Fields):
    job_id: int
    name: str  # a number, "batch" or "interactive"
    tasks: int  # on this node

    @property
    def is_whole_job(self) -> bool:
        """Batch and interactive steps hold all that the job has on their node."""
        return self.name in ("batch", "interactive")
