"""The step's one request to the controller, which may never answer."""

from __future__ import annotations

import _thread
import time

from ..errors import SlurmError
from ..slurm.api import Api

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..slurm.job import Job


class JobQuery:
    """Runs in a thread, since a call into Slurm cannot be interrupted. The thread ends with the process."""

    def __init__(self, job_id: int, node: str) -> None:
        import _shardguard_slurm  # type: ignore[import-not-found]

        self._api = Api(_shardguard_slurm, node)
        self._answer: Job | Exception | None = None
        self._running = _thread.allocate_lock()
        self._running.acquire()
        try:
            _thread.start_new_thread(self._run, (job_id,))
        except RuntimeError:  # the user has as many processes as the limit allows
            self._run(job_id)

    def _run(self, job_id: int) -> None:
        try:
            self._answer = self._api.job(job_id)
        except SlurmError:
            pass
        except Exception as error:
            self._answer = error
        finally:
            self._running.release()

    def result(self, deadline: float) -> Job | None:
        """None where the controller has refused, or has not answered by the deadline."""
        self._running.acquire(timeout=max(deadline - time.monotonic(), 0))
        answer = self._answer
        if isinstance(answer, Exception):
            raise answer
        return answer
