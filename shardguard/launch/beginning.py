"""Root's work at a shard step's start: the job's folder, its record, its ledger and the step's option."""

from __future__ import annotations

import posix

from .. import option
from ..errors import ShareError
from ..sizes import is_count
from ..slurm import gres
from ..state.job_state import JobState, attempt
from . import descriptors, query

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..slurm.job import Job
    from .facts import Facts


class Prepared:
    """What root leaves for the rest of the launch."""

    def __init__(self, ledger: str, ledger_error: str, record: Callable[[], tuple[Job | None, str]]) -> None:
        self.ledger = ledger  # also one without its blocks: the driver layer joins it once there is room
        self.ledger_error = ledger_error  # a fault, for a task that needs the ledger
        self.record = record  # waits for the job's record; see `query.start`


def _is_of_this_run(job: Job, facts: Facts) -> bool:
    """Whether an earlier step's record still holds. False only costs a request.

    A requeued job keeps its id, and a controller that has lost its state gives out old ids again. SPANK's own
    restart count is always 0, so this goes by the one that steps inherit from the script. A step from outside
    the job has none, and no SLURM_JOB_GPUS either.
    """
    variables = facts.variables
    may_be_requeued = job.has_script or job.component is not None
    if facts.step.name in ("0", "batch") or (may_be_requeued and "SLURM_JOB_GPUS" not in variables):
        return False
    shards = variables.get("SLURM_SHARDS_ON_NODE", "")
    try:
        held = sum(gpu.held for gpu in gres.job_shards(job.detail).values())
    except ShareError:
        return False
    fits = is_count(shards) and int(shards) <= held
    return fits and variables.get("SLURM_RESTART_COUNT", "0") == str(job.restarts)


def _stored_record(facts: Facts, state: JobState) -> Job | None:
    if facts.step.name == "batch":
        state.begin_run()
    job = state.record(facts.uid)
    return job or state.take_back_record(facts.uid, lambda earlier: _is_of_this_run(earlier, facts))


def _note_step(facts: Facts, state: JobState) -> None:
    attempt(state.write, f"{facts.step.name}.running")
    if facts.step.name in ("0", "batch", "interactive"):
        attempt(state.write, "first")
    if option.parse(facts.flag):
        attempt(state.write, f"{facts.step.name}.option", facts.flag + "\n")


def prepare(facts: Facts, reserve: Callable[[int, int], int]) -> Prepared:
    """Every job gets a ledger: which layers a task has is decided later, as the job's user."""
    if not facts.has_shards:
        return Prepared("", "", lambda: (None, ""))
    state = JobState(facts.node_fd, facts.step.job_id)
    ledger, error = f"{facts.node_dir}/{state.path}/ledger", ""
    if facts.is_of_task:
        record = state.record(facts.uid)
        found = (ledger, "") if state.has("ledger") else ("", "the policy was killed")
        return Prepared(*found, lambda: (record, ""))
    try:
        if facts.node_dir_errno:
            raise OSError(facts.node_dir_errno, posix.strerror(facts.node_dir_errno))
        lock = state.join(facts.deadline(query.RECORD_DEADLINE))
    except OSError as failure:
        return Prepared("", str(failure.strerror), query.start(facts, JobState(-1, facts.step.job_id)))
    descriptors.send(facts.mailbox_fd, descriptors.LOCK, lock)  # there it stays locked until the step ends
    posix.close(lock)

    job = _stored_record(facts, state)
    wait = (lambda: (job, "")) if job else query.start(facts, state)
    _note_step(facts, state)
    try:
        state.make_ledger(facts.uid, reserve)
    except OSError as failure:
        ledger, error = ledger if state.has("ledger") else "", str(failure.strerror)
        attempt(state.write, "unguarded")
    return Prepared(ledger, error, wait)
