"""What `check` has found so far."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import ShardguardError

FINE, WARNING, FAULT = "ok", "warning", "fault"


class Finding(NamedTuple):
    level: str
    topic: str
    message: str


class Findings(list[Finding]):
    def ok(self, topic: str, message: str) -> None:
        self.append(Finding(FINE, topic, message))

    def warn(self, topic: str, message: str) -> None:
        self.append(Finding(WARNING, topic, message))

    def fault(self, topic: str, message: str) -> None:
        self.append(Finding(FAULT, topic, message))

    @contextlib.contextmanager
    def about(self, topic: str, level: str = FAULT) -> Iterator[None]:
        """An error ends this part of the check alone, as a finding."""
        try:
            yield
        except (ShardguardError, OSError) as error:
            self.append(Finding(level, topic, str(error)))
