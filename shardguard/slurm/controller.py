"""Requests to the controller, each in a helper that loads libslurm and slurm.conf afresh."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from ..gpus.helper import Helper
from ..installation import Installation
from . import library
from .api import Api
from .job import Job
from .owners import Owner

T = TypeVar("T")

NO_SUCH_JOB = 0xFFFFFFF0  # above any MaxJobId, with a federation's bits too


class Controller:
    def __init__(self, installation: Installation, node: str, timeout: float) -> None:
        self.installation = installation
        self._node = node
        self._helper = Helper("the controller", timeout)

    def ask(self, request: Callable[[Api], T]) -> T:
        return self._helper.call(lambda: request(library.connect(self.installation, self._node)))

    def find(self, owners: Sequence[Owner]) -> list[Job | None]:
        """One request for each job, and never the whole queue. None for a job that does not hold the node."""
        return self.ask(lambda api: [api.find(*owner) for owner in owners])

    def ping(self) -> None:
        """Raises unless the controller in charge answers. Slurm's own ping also reaches a backup at rest."""
        self.find([Owner(NO_SUCH_JOB)])
