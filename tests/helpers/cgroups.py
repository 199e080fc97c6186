"""A cluster whose jobs are tracked and constrained by cgroups."""

import contextlib
import os
import stat
from pathlib import Path

import pytest

CGROUPS = Path("/sys/fs/cgroup")
UNUSED_MAJOR = 240
MARKS = [
    pytest.mark.root,
    pytest.mark.skipif(not (CGROUPS / "devices").is_dir(), reason="the sandbox has cgroups under v1 only"),
]
SLURM_CONF = {"TaskPlugin": "task/cgroup", "ProctrackType": "proctrack/cgroup", "PrologFlags": "Contain"}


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
            for path, _, _ in os.walk(folder, topdown=False):
                os.rmdir(path)
