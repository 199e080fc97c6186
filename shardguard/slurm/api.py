"""Slurm's C API, through the module that `shardguard.installer` compiles against the site's headers."""

from __future__ import annotations

import pwd

from ..errors import SlurmError
from .job import Job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def user_name(uid: int) -> str:
    """The number, for a user who has no name here. A directory service can take seconds."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


class Api:
    """Every call is one request to the controller, and blocks for up to its MessageTimeout and retries."""

    def __init__(self, bindings: Any, node: str, name_of: Callable[[int], str] = user_name) -> None:
        self._ffi = bindings.ffi
        self._lib = bindings.lib
        self._node = node.encode("utf-8", "surrogateescape")
        self._name_of = name_of
        self._users: dict[int, str] = {}

    def job(self, job_id: int) -> Job:
        job = self.find(job_id)
        if not job:
            raise SlurmError(f"the controller does not list job {job_id} on this node")
        return job

    def find(self, job_id: int, sluid: int = 0) -> Job | None:
        """By the SLUID, if one is given. None unless the job holds this node."""
        lib, answer = self._lib, self._ffi.new("job_info_msg_t **")
        result = lib.load_job_by_sluid(answer, sluid) if sluid else lib.load_job(answer, job_id)
        if result != 0 and self._ffi.errno == lib.ESLURM_INVALID_JOB_ID:
            return None
        self._check(result, f"load job {job_id or sluid}")
        try:
            # An array's or a heterogeneous job's first id brings the other parts' records along.
            for record in (answer[0].job_array + index for index in range(answer[0].record_count)):
                is_wanted = lib.sluid_of(record) == sluid if sluid else lib.id_of(record) == job_id
                if is_wanted and lib.holds_nodes(record):
                    position = lib.node_position(record, self._node)
                    return self._job(record, position) if position >= 0 else None
            return None
        finally:
            lib.slurm_free_job_info_msg(answer[0])

    def notify(self, job_id: int, message: str) -> None:
        """Shows `message` on the job's terminal or in its output file."""
        self._check(self._lib.notify_job(job_id, message.encode("utf-8", "replace")), f"notify job {job_id}")

    def cancel(self, job_id: int) -> None:
        self._check(self._lib.cancel_job(job_id), f"cancel job {job_id}")

    def set_admin_comment(self, job_id: int, text: str) -> None:
        """Replaces that of this job alone, also in an array or a heterogeneous job. Only root may."""
        result = self._lib.set_admin_comment(job_id, text.encode("utf-8", "replace"))
        self._check(result, f"set the AdminComment of job {job_id}")

    def _check(self, result: int, action: str) -> None:
        if result != 0:
            raise SlurmError(f"cannot {action}: {self._text(self._lib.slurm_strerror(self._ffi.errno))}")

    def _text(self, pointer: Any) -> str:
        return self._ffi.string(pointer).decode("utf-8", "surrogateescape") if pointer else ""

    def _job(self, record: Any, position: int) -> Job:
        uid = record.user_id
        if uid not in self._users:
            self._users[uid] = self._name_of(uid)
        details = [self._text(record.gres_detail_str[node]) for node in range(record.gres_detail_cnt)]
        return Job(
            id=self._lib.id_of(record),
            uid=uid,
            user=self._users[uid],
            account=self._text(record.account),
            qos=self._text(record.qos),
            partition=self._text(record.partition),
            name=self._text(record.name),
            detail=details[position] if position < len(details) else "",
            suspended=bool(self._lib.is_suspended(record)),
            restarts=record.restart_cnt,
            sluid=self._lib.sluid_of(record),
            resized=bool(self._lib.was_resized(record)),
            uniform=position < len(details) and len(set(details)) == 1,
            nodes=record.num_nodes,
            component=record.het_job_offset if record.het_job_id else None,
            has_script=bool(record.batch_flag and not record.het_job_offset),
        )
