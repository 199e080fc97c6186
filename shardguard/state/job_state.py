"""A job's folder, `STATE_DIR/NODE/jobs/ID`, which only root writes to. Launches import this.

    lock          each step holds it shared while its tasks run; whoever gets it alone removes the folder
    STEP.running  it goes when the step's ending has noted how it went
    first         the run's first step has been here
    unguarded     after a fault, a task ran without the layers. Other marks are names in state/account.py
    STEP.option   the step's --shardguard value, for `shardguard watch`
    readings      what the cards have shown of the job; `told.KIND` marks a message that it has had
    record        the controller's record of the job; steps that ask for it take turns by the file `query`
    ledger        the driver layer's; it belongs to the job's user, and root never reads it

While a job has no step on the node, these wait in `STATE_DIR/NODE/recent`:

    ID            its record
    ID.START      the account of the run that began at that time, until the agent has written its note
    ID.lost       a folder went without adding to the account
"""

from __future__ import annotations

import errno
import fcntl
import posix
import time

from . import ledger, records
from .account import Account, decode

TYPE_CHECKING = False
if TYPE_CHECKING:
    import os
    from collections.abc import Callable

    from ..slurm.job import Job

RECENT = 600  # seconds that a record waits for its job's next step
MOST_ACCOUNTS, OLDEST_ACCOUNT = 512, 7 * 86400  # of those that wait longer, for a step or for slurmdbd
SWEEP_EVERY = 60  # seconds
NEW = posix.O_WRONLY | posix.O_CREAT | posix.O_TRUNC
PUBLIC = "public"  # the agent's empty file; only while it exists may everyone read a new record


def is_protected(status: os.stat_result, daemon_uid: int) -> bool:
    """Whether only root and slurmd's user can write to the file or folder."""
    return status.st_uid in (0, daemon_uid) and not status.st_mode & 0o022


def attempt(action: Callable[..., object], *arguments: object, **options: object) -> bool:
    """Whether it raised no OSError. It stands in for contextlib.suppress, which is slow to import."""
    try:
        action(*arguments, **options)
    except OSError:
        return False
    return True


def make_folder(node: int, path: str) -> None:
    """Raises PermissionError for one that is there already, and that others can write to."""
    try:
        posix.mkdir(path, 0o755, dir_fd=node)
    except FileExistsError:
        if not is_protected(posix.stat(path, dir_fd=node), posix.geteuid()):
            raise PermissionError(errno.EPERM, posix.strerror(errno.EPERM)) from None


def _names_in(node: int, path: str) -> list[str]:
    folder = posix.open(path, posix.O_RDONLY | posix.O_DIRECTORY | posix.O_NOFOLLOW, dir_fd=node)
    try:
        return posix.listdir(folder) if is_protected(posix.fstat(folder), posix.geteuid()) else []
    finally:
        posix.close(folder)


def _age(node: int, path: str) -> float:
    try:
        return abs(time.time() - posix.stat(path, dir_fd=node).st_mtime)
    except OSError:
        return float("inf")


def _access_list(uid: int) -> bytes:
    """The kernel's form of user::rw-, user:UID:r--, group::---, mask::r--, other::---."""
    entries = ((1, 6, 0), (2, 4, uid), (4, 0, 0), (16, 4, 0), (32, 0, 0))
    packed = ((tag | rights << 16 | who << 32).to_bytes(8, "little") for tag, rights, who in entries)
    return (2).to_bytes(4, "little") + b"".join(packed)


class JobState:
    def __init__(self, node: int, job_id: int) -> None:
        """`node` is the open folder `STATE_DIR/NODE`. A method raises OSError unless it says otherwise."""
        self._node, self._id = node, job_id
        self.path, self._recent = f"jobs/{job_id}", f"recent/{job_id}"

    def open(self, name: str, flags: int, mode: int = 0o600) -> int:
        flags |= posix.O_NOFOLLOW | posix.O_NONBLOCK
        return posix.open(f"{self.path}/{name}", flags, mode, dir_fd=self._node)

    def has(self, name: str) -> bool:
        return posix.access(f"{self.path}/{name}", posix.F_OK, dir_fd=self._node)

    def names(self) -> list[str]:
        """Never raises."""
        try:
            return _names_in(self._node, self.path)
        except OSError:
            return []

    def write(self, name: str, text: str = "", mode: int = 0o644) -> None:
        with open(self.open(name, NEW, mode), "wb") as file:
            file.write(text.encode())

    def discard(self, name: str) -> None:
        """Never raises."""
        attempt(posix.unlink, f"{self.path}/{name}", dir_fd=self._node)

    def _move(self, source: str, target: str) -> None:
        posix.rename(source, target, src_dir_fd=self._node, dst_dir_fd=self._node)

    def _lock(self, how: int) -> int | None:
        """None while another step's lock is in the way, or once the folder has gone."""
        try:
            fd = self.open("lock", posix.O_RDWR | posix.O_CREAT)
        except FileNotFoundError:
            return None
        if attempt(fcntl.flock, fd, how | fcntl.LOCK_NB) and posix.fstat(fd).st_nlink:
            return fd
        posix.close(fd)
        return None

    def join(self, deadline: float) -> int:
        """Makes the folder if need be. It stays for as long as the descriptor that this gives is open."""
        make_folder(self._node, "jobs")
        attempt(self.remove_if_unused)  # the previous step's, if that has not yet removed it
        while True:
            try:
                posix.mkdir(self.path, 0o755, dir_fd=self._node)
            except FileExistsError:
                pass
            if (lock := self._lock(fcntl.LOCK_SH)) is not None:
                return lock
            if time.monotonic() > deadline:
                raise BlockingIOError(errno.EAGAIN, posix.strerror(errno.EAGAIN))
            time.sleep(0.001)  # another step is removing it just now

    def leave(self, lock: int) -> bool:
        """Whether this step was the last, and now has the folder alone. Otherwise Linux drops its lock."""
        return attempt(fcntl.flock, lock, fcntl.LOCK_EX | fcntl.LOCK_NB) and posix.fstat(lock).st_nlink > 0

    def remove(self, is_settled: bool) -> None:
        """For whoever has the folder alone. Never raises."""
        names = self.names()
        if len(names) > 1 and attempt(make_folder, self._node, "recent"):
            attempt(self._move, f"{self.path}/record", self._recent)
            if not is_settled and "ledger" in names:  # the agent's last reading can outlast a settled folder
                attempt(posix.mknod, f"{self._recent}.lost", 0o600, dir_fd=self._node)
        for name in sorted(names, key="lock".__eq__):  # once the lock has gone, a new step may move in
            self.discard(name)
        attempt(posix.rmdir, self.path, dir_fd=self._node)

    def remove_if_unused(self) -> None:
        if (lock := self._lock(fcntl.LOCK_EX)) is not None:
            self.remove(is_settled=False)
            posix.close(lock)

    def has_lost_figures(self) -> bool:
        return posix.access(f"{self._recent}.lost", posix.F_OK, dir_fd=self._node)

    def begin_run(self) -> None:
        """Drops what is from before a requeue. Never raises."""
        self.discard("record")
        attempt(posix.unlink, f"{self._recent}.lost", dir_fd=self._node)

    def account(self, start: int) -> Account | None:
        """Of the run's steps that have left the node. Never raises."""
        try:
            fd = posix.open(f"{self._recent}.{start}", posix.O_RDONLY, dir_fd=self._node)
            with open(fd, "rb", 0) as file:
                found = decode(file.read().decode("ascii", "replace"))
        except OSError:
            return None
        return found.missing("lost") if found and self.has_lost_figures() else found

    def store_account(self, start: int, settled: Account) -> None:
        make_folder(self._node, "recent")
        self.write("account", settled.encode(), 0o600)
        self._move(f"{self.path}/account", f"{self._recent}.{start}")

    def make_ledger(self, uid: int, reserve: Callable[[int, int], int]) -> None:
        """`reserve` gives a file its blocks and leaves its size 0, which tells that no GPU was used yet."""
        path = f"{self.path}/ledger"
        try:
            posix.mknod(path, 0o600, dir_fd=self._node)
        except FileExistsError:
            pass  # the step that made it may not yet have given it away
        posix.chown(path, uid, -1, dir_fd=self._node, follow_symlinks=False)
        if posix.stat(path, dir_fd=self._node).st_blocks >= ledger.SIZE // 512:
            return
        with open(self.open("ledger", posix.O_WRONLY), "wb", 0) as file:
            error = reserve(file.fileno(), ledger.SIZE)
        if error in (errno.EOPNOTSUPP, errno.ENOSYS):  # then it is enough that there is room now
            disk = posix.statvfs(self._node)
            error = errno.ENOSPC if disk.f_blocks and disk.f_bavail * disk.f_frsize < ledger.SIZE else 0
        if error:
            raise OSError(error, posix.strerror(error))

    def _read_record(self, path: str, uid: int) -> Job | None:
        try:
            job = records.read(path, self._node)
        except OSError:
            return None
        return job if job and (job.id, job.uid) == (self._id, uid) else None

    def record(self, uid: int) -> Job | None:
        """Never raises."""
        return self._read_record(f"{self.path}/record", uid)

    def take_back_record(self, uid: int, is_current: Callable[[Job], bool]) -> Job | None:
        """The one that the job's previous step has left, unless it is old or not current. Never raises."""
        job = self._read_record(self._recent, uid) if _age(self._node, self._recent) <= RECENT else None
        if not (job and is_current(job) and attempt(make_folder, self._node, "recent")):
            return None
        return job if attempt(self._move, self._recent, f"{self.path}/record") else None

    def renew_record(self) -> None:
        """Its time in `recent` counts from now. Never raises."""
        for path in (f"{self.path}/record", self._recent):
            attempt(posix.utime, path, dir_fd=self._node, follow_symlinks=False)

    def store_record(self, job: Job) -> None:
        """Newer Slurm does not tell slurmstepd of PrivateData, so the agent says when jobs are public.

        Otherwise an ACL admits the job's user, who could rewrite a file that was given away.
        """
        with open(self.open("record.new", NEW), "wb") as file:
            if posix.access(PUBLIC, posix.F_OK, dir_fd=self._node):
                posix.fchmod(file.fileno(), 0o644)
            else:
                attempt(posix.setxattr, file.fileno(), "system.posix_acl_access", _access_list(job.uid))
            file.write(records.encode(job))
        self._move(f"{self.path}/record.new", f"{self.path}/record")


def sweep(node: int) -> None:
    """Removes the folders of jobs whose last step could not."""
    make_folder(node, "jobs")
    for name in filter(str.isdecimal, _names_in(node, "jobs")):
        attempt(JobState(node, int(name)).remove_if_unused)


def prune(node: int) -> None:
    """Sweeps, for a node without an agent, and drops old records: no hook tells of a job's end cheaply."""
    stamp = "recent/.pruned"
    if _age(node, stamp) <= SWEEP_EVERY:
        return
    make_folder(node, "recent")
    attempt(posix.mknod, stamp, 0o600, dir_fd=node)
    attempt(posix.utime, stamp, dir_fd=node)
    sweep(node)
    by_age = sorted((_age(node, f"recent/{name}"), name) for name in _names_in(node, "recent"))
    for place, (age, name) in enumerate(by_age):
        if age > RECENT and (name.isdecimal() or place >= MOST_ACCOUNTS or age > OLDEST_ACCOUNT):
            attempt(posix.unlink, f"recent/{name}", dir_fd=node)
