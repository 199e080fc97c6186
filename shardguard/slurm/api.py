"""Slurm's C API, through the module that `shardguard.installer` compiles against the site's headers."""

from __future__ import annotations

import pwd

from ..errors import SlurmError
from . import gres, hostlist, limits
from .job import Job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

SIGKILL = 9
ENFORCE_LIMITS = 2  # of AccountingStorageEnforce; the public headers lack it


def user_name(uid: int) -> str:
    """The number, for a user who has no name here. A directory service can take seconds."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


class Api:
    """Every call is one request to the controller, and blocks for up to its MessageTimeout and retries.

    So it is used only in a child that exits after its requests, and it does not free the answers.
    """

    def __init__(self, bindings: Any, node: str, name_of: Callable[[int], str] = user_name) -> None:
        self._ffi = bindings.ffi
        self._lib = bindings.lib
        self._node = node
        self._name_of = name_of
        self._users: dict[int, str] = {}
        self._named: dict[int, Any] = {}

    def job(self, job_id: int) -> Job:
        if job := self.find(job_id):
            return job
        raise SlurmError(f"the controller does not list job {job_id} on this node")

    def _load(self, action: str, job_id: int, sluid: int = 0) -> Any:
        """By the SLUID, if one is given. None for a job that the controller does not know."""
        lib, answer = self._lib, self._ffi.new("job_info_msg_t **")
        result = lib.load_job_by_sluid(answer, sluid) if sluid else lib.load_job(answer, job_id)
        if result != 0 and self._ffi.errno == lib.ESLURM_INVALID_JOB_ID:
            return None
        self._check(result, action)
        # An array's or a heterogeneous job's first id brings the other parts' records along.
        records = (answer[0].job_array + index for index in range(answer[0].record_count))
        key = lib.sluid_of if sluid else lib.id_of
        return next((record for record in records if key(record) == (sluid or job_id)), None)

    def find(self, job_id: int, sluid: int = 0) -> Job | None:
        """None unless the job holds this node."""
        lib, record = self._lib, self._load(f"load job {job_id or sluid}", job_id, sluid)
        if not record or record.job_state & lib.JOB_STATE_BASE not in (lib.JOB_RUNNING, lib.JOB_SUSPENDED):
            return None
        nodes = hostlist.expand(self.text(record.nodes))  # in the order of gres_detail_str
        return self._job(record, nodes.index(self._node)) if self._node in nodes else None

    def _exact_name(self, job_id: int, action: str, by_component: bool) -> bytes:
        """One element of an array has the whole job's id, as has a heterogeneous job's first component."""
        record = self._named[job_id] = self._named.get(job_id) or self._load(action, job_id)
        if record and record.array_task_id != self._lib.NO_VAL:
            return b"%d_%d" % (record.array_job_id, record.array_task_id)
        if record and record.het_job_id and by_component:
            return b"%d+%d" % (record.het_job_id, record.het_job_offset)
        return b"%d" % job_id

    def notify(self, job_id: int, message: str) -> None:
        """Shows `message` on the job's terminal or in its output file."""
        self._check(self._lib.notify_job(job_id, message.encode("utf-8", "replace")), f"notify job {job_id}")

    def cancel(self, job_id: int) -> None:
        """Slurm cancels the components of a heterogeneous job only together."""
        action = f"cancel job {job_id}"
        name = self._exact_name(job_id, action, by_component=False)
        self._check(self._lib.slurm_kill_job2(name, SIGKILL, 0, self._ffi.NULL), action)

    def set_admin_comment(self, job_id: int, text: str) -> None:
        """Of this job alone, also in an array or a heterogeneous job. Only root may, while the job runs."""
        self.update(job_id, f"set the AdminComment of job {job_id}", admin_comment=text)

    def update(self, job_id: int, action: str, **fields: str) -> None:
        """Sets these strings of `job_desc_msg_t`, for this job alone."""
        update = self._ffi.new("job_desc_msg_t *")
        self._lib.slurm_init_job_desc_msg(update)
        values = {key: text.encode("utf-8", "surrogateescape") for key, text in fields.items()}
        values["job_id_str"] = self._exact_name(job_id, action, by_component=True)
        strings = {key: self._ffi.new("char[]", value) for key, value in values.items()}  # alive for the call
        for key, string in strings.items():
            setattr(update, key, string)
        self._change(action, self._lib.slurm_update_job2, update)

    def requeue(self, job_id: int) -> None:
        """With JOB_RUNNING, Slurm leaves alone a job that has ended meanwhile, and reports success."""
        name = self._exact_name(job_id, "requeue it", by_component=False)
        self._change("requeue it", self._lib.slurm_requeue2, name, self._lib.JOB_RUNNING)

    def running(self, job_id: int) -> Any:
        """Slurm's own `job_info_t`. None unless the job runs, and is not being preempted."""
        record = self._named[job_id] = self._load("ask the controller", job_id)
        is_running = record and record.job_state & self._lib.JOB_STATE_BASE == self._lib.JOB_RUNNING
        return record if is_running and not record.preempt_time else None

    def shard_limit(self, job: Any, gpu_type: str) -> int:
        """Per node, for a `running` job. See limits.py."""
        ffi, lib, action = self._ffi, self._lib, "read its limits"
        conf, parts = ffi.new("slurm_conf_t **"), ffi.new("partition_info_msg_t **")
        self._check(lib.slurm_load_ctl_conf(0, conf), action)
        if not (conf[0].accounting_storage_enforce & ENFORCE_LIMITS and job.assoc_id):
            return limits.UNSET
        names = [job.qos]
        if lib.slurm_load_partitions(0, parts, lib.SHOW_ALL) == 0:  # PrivateData can hide them
            listed = (parts[0].partition_array + index for index in range(parts[0].record_count))
            names += [part.qos_char for part in listed if self.text(part.name) == self.text(job.partition)]

        request, answer = ffi.new("assoc_mgr_info_request_msg_t *"), ffi.new("assoc_mgr_info_msg_t **")
        request.flags = lib.ASSOC_MGR_INFO_FLAG_ASSOC | lib.ASSOC_MGR_INFO_FLAG_QOS
        request.acct_list, request.qos_list = self._list([job.account]), self._list(names)
        self._check(lib.slurm_load_assoc_mgr_info(request, answer), action)
        info, shards = answer[0], ("gres/shard", f"gres/shard:{gpu_type}")
        qos = self._records(info.qos_list, "slurmdb_qos_rec_t *")  # in the order of `names`
        if qos and not qos[0].flags & lib.QOS_FLAG_OVER_PART_QOS:
            qos.reverse()
        own = [it for it in self._records(info.assoc_list, "slurmdb_assoc_rec_t *") if it.id == job.assoc_id]
        tres = [index for index in range(info.tres_cnt) if self.text(info.tres_names[index]) in shards]
        return limits.per_node(qos, own, tres, job.num_nodes)

    def _list(self, strings: list[Any]) -> Any:
        made = self._lib.slurm_list_create(self._ffi.NULL)
        for string in filter(None, strings):
            self._lib.slurm_list_append(made, string)
        return made

    def _records(self, source: Any, c_type: str) -> list[Any]:
        items = iter(lambda: self._lib.slurm_list_pop(source), self._ffi.NULL) if source else ()
        return [self._ffi.cast(c_type, item) for item in items]

    def has_unlike_shards(self) -> bool:
        """Whether the cluster has shards of several types. True also where PrivateData hides the nodes."""
        answer = self._ffi.new("node_info_msg_t **")
        if self._lib.slurm_load_node(0, answer, self._lib.SHOW_ALL) != 0:
            return True
        listed = {self.text(answer[0].node_array[node].gres) for node in range(answer[0].record_count)}
        return len({gpu.type for text in listed for gpu in gres.node_devices(text) if gpu.shards}) != 1

    def _change(self, action: str, call: Callable[..., int], *arguments: object) -> None:
        parts = self._ffi.new("job_array_resp_msg_t **")
        self._check(call(*arguments, parts), action)
        if parts[0] and parts[0].job_array_count:  # an array element's refusal comes as a list of one code
            self._ffi.errno = refusal = parts[0].error_code[0]
            self._check(refusal, action)

    def details(self, record: Any) -> list[str]:
        """Each node's `Job.detail`."""
        return [self.text(record.gres_detail_str[node]) for node in range(record.gres_detail_cnt)]

    def _check(self, result: int, action: str) -> None:
        if result != 0:
            raise SlurmError(f"cannot {action}: {self.text(self._lib.slurm_strerror(self._ffi.errno))}")

    def text(self, pointer: Any) -> str:
        return self._ffi.string(pointer).decode("utf-8", "surrogateescape") if pointer else ""

    def _job(self, record: Any, position: int) -> Job:
        uid = record.user_id
        if uid not in self._users:
            self._users[uid] = self._name_of(uid)
        details = self.details(record)
        return Job(
            id=self._lib.id_of(record),
            uid=uid,
            user=self._users[uid],
            account=self.text(record.account),
            qos=self.text(record.qos),
            partition=self.text(record.partition),
            name=self.text(record.name),
            detail=details[position] if position < len(details) else "",
            suspended=record.job_state & self._lib.JOB_STATE_BASE == self._lib.JOB_SUSPENDED,
            restarts=record.restart_cnt,
            sluid=self._lib.sluid_of(record),
            resized=0 < record.resize_time >= record.start_time,  # it has lost nodes in this run
            uniform=position < len(details) and len(set(details)) == 1,
            nodes=record.num_nodes,
            component=record.het_job_offset if record.het_job_id else None,
            has_script=bool(record.batch_flag and not record.het_job_offset),
            start=record.start_time,
        )
