"""Clusters whose jobs are tracked and constrained by cgroups."""

import contextlib
import os
import stat
from pathlib import Path

import pytest

from tests.helpers.clusters import TestCluster, compiled

CGROUPS = Path("/sys/fs/cgroup")
UNIFIED = CGROUPS / "unified"  # cgroup v2, on a machine that also has v1
UNUSED_MAJOR = 240
MARKS = [
    pytest.mark.root,
    pytest.mark.skipif(not (CGROUPS / "devices").is_dir(), reason="the sandbox has cgroups under v1 only"),
]
SLURM_CONF = {"TaskPlugin": "task/cgroup", "ProctrackType": "proctrack/cgroup", "PrologFlags": "Contain"}


def remove(cgroup):
    for path, _, _ in os.walk(cgroup, topdown=False):
        os.rmdir(path)


@contextlib.contextmanager
def constrained(cluster, dev=None):
    """Starts a cluster that has SLURM_CONF's settings, and two GPUs unless `dev` has its device files."""
    if cluster.gpus:
        cluster.gpus.obey_device_cgroups(dev or cluster.folder / "dev")
    for minor in range(2):
        (cluster.folder / f"dev/nvidia{minor}").unlink()
        os.mknod(cluster.folder / f"dev/nvidia{minor}", stat.S_IFCHR | 0o644, os.makedev(UNUSED_MAJOR, minor))
    # Slurm gets cgroups of its own to stand for the machine's.
    own = [CGROUPS / name / cluster.folder.name for name in ("devices", "freezer")]
    (cluster.folder / "cgroup").mkdir()
    for folder in own:
        folder.mkdir()
        (cluster.folder / "cgroup" / folder.parent.name).symlink_to(folder)
    lines = f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={cluster.folder}/cgroup\nConstrainDevices=yes\n"
    (cluster.etc / "cgroup.conf").write_text(lines)
    try:
        with cluster:
            yield cluster
    finally:
        for folder in own:
            remove(folder)


# Slurm refuses cgroup v2 on a machine that also has v1, so it is shown only the lines of v2.
ONLY_V2 = r"""
#define _GNU_SOURCE
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

int open(const char *path, int flags, mode_t mode)
{
    char text[8192] = "";
    int fd = syscall(SYS_openat, -100, path, flags, mode);

    if (fd < 0 || fnmatch("/proc/*/cgroup", path, 0) != 0 || read(fd, text, sizeof text - 1) < 0)
        return fd;
    close(fd);
    fd = memfd_create("cgroup", MFD_CLOEXEC);
    dprintf(fd, "%s", strcmp(path, "/proc/1/cgroup") ? strstr(text, "0::") : "0::/\n");
    lseek(fd, 0, SEEK_SET);
    return fd;
}
int open64(const char *path, int flags, mode_t mode) __attribute__((alias("open")));
"""
ENTER_V2 = """
echo $$ >"$0/cgroup.procs"
exec unshare --cgroup --mount sh -ec '
    umount --lazy "$0"; mount -t cgroup2 none "$0"; mkdir -p "$0/system.slice"; exec "$@"' /sys/fs/cgroup "$@"
"""


class UnifiedCluster(TestCluster):
    """One node under proctrack/cgroup and cgroup v2, where slurmstepd and its forks are in the step's cgroup.

    As in a container, slurmd sees a new cgroup as the root. That needs no controllers for tracking.
    """

    def __init__(self, *arguments, slurm_conf=(), **options):
        conf = {"ProctrackType": "proctrack/cgroup", **dict(slurm_conf)}
        self._own = None
        super().__init__(*arguments, slurm_conf=conf, **options)
        self._shim = compiled(ONLY_V2, self.folder / "only_v2.so")
        (self.etc / "cgroup.conf").write_text("CgroupPlugin=cgroup/v2\nIgnoreSystemd=yes\n")
        self._own = (UNIFIED if UNIFIED.exists() else CGROUPS) / self.folder.name
        self._own.mkdir()

    def _spawn(self, name, command, extra):
        if name in self.nodes:
            command = ["sh", "-ec", ENTER_V2, str(self._own), *command]
            extra = {**extra, "LD_PRELOAD": f"{extra.get('LD_PRELOAD', self.loopback)}:{self._shim}"}
        super()._spawn(name, command, extra)

    def stop(self):
        super().stop()
        if self._own:
            remove(self._own)
