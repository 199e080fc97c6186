"""Which job a process belongs to."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from shardguard.slurm.controller import Controller
from shardguard.slurm.owners import Owner, Owners, from_cgroups
from tests.helpers.cgroups import remove
from tests.helpers.clusters import TestCluster, wait_for
from tests.site.monitor.actors import Holder

FREEZER = Path("/sys/fs/cgroup/freezer")
V2 = "0::/system.slice/slurmstepd.scope"
USERS = "0::/user.slice/user-1000.slice/user@1000.service/app.slice"


@pytest.mark.parametrize(
    ("cgroups", "owner"),
    [
        ("5:memory:/system.slice/slurmd.service\n4:freezer:/slurm/uid_1000/job_7/step_0\n0::/\n", Owner(7)),
        ("3:devices:/slurm_n1/uid_0/job_12345678/step_batch/task_0\n", Owner(12345678)),
        (f"{V2}/job_7/step_extern/user/task_special\n", Owner(7)),
        ("0::/system.slice/n1_slurmstepd.scope/job_7/step_0/user/task_0\n", Owner(7)),
        ("0::/kubepods.slice/pod1/system.slice/slurmstepd.scope/job_7/step_0/user\n", Owner(7)),
        (f"{V2}/s000000000001Z/step_0/user/task_0\n", Owner(0, 63)),
        (f"{V2}/sFZZZZZZZZZZZZ/step_0/user/task_0\n", Owner(0, 2**64 - 1)),
        (f"{V2}/job_7/step_0/user/task_0/slurmstepd.scope/job_8\n", Owner(7)),
        (f"{V2}/system\n", None),
        (f"{V2}/job_7x/step_0\n", None),
        (f"{USERS}/slurmstepd.scope/job_7/step_0\n", None),
        (f"{USERS}/slurm/uid_1000/job_7/step_0\n", None),
        ("0::/system.slice/job_7\n", None),
        ("", None),
    ],
)
def test_only_slurms_own_cgroups_name_a_job(cgroups, owner):
    assert from_cgroups(cgroups.encode()) == owner


def test_a_slurmstepds_title_counts_only_on_a_process_of_slurmds_user(public_path):
    program = shutil.copy("/bin/sleep", public_path / "slurmstepd")
    owners = Owners(os.getuid())
    with subprocess.Popen(
        ["slurmstepd: [7.batch]", "60"], executable=program, start_new_session=True
    ) as lookalike:
        try:
            assert wait_for(lambda: owners.of([lookalike.pid])) == {lookalike.pid: Owner(7)}
            assert Owners(os.getuid() + 1).of([lookalike.pid]) == {}
        finally:
            lookalike.kill()
    assert owners.of([lookalike.pid]) == {}


def test_the_controllers_sluid_is_the_one_that_slurm_prints(cluster, monkeypatch):
    """From 26.05 it names the job's cgroup. Before, no job has one."""
    job = Holder(cluster, 1, "--gres=shard:1")
    owner = Owner(job.id)
    if cluster.release >= (26, 5):
        sluid = cluster.run("squeue", "-h", "-j", str(job.id), "-O", "sluid").stdout.strip()
        owner = from_cgroups(f"{V2}/{sluid}/step_0".encode())
    monkeypatch.setenv("SLURM_CONF", f"{cluster.etc}/slurm.conf")
    (found,) = Controller(cluster.installation, "n1", 20).find([owner])
    assert (found.id, found.sluid) == (job.id, owner.sluid)


@pytest.mark.root
@pytest.mark.skipif(not FREEZER.is_dir(), reason="the sandbox has cgroups under v1 only")
def test_a_process_that_has_left_its_parent_is_found_by_its_real_cgroup(installation):
    cluster = TestCluster(installation, slurm_conf={"ProctrackType": "proctrack/cgroup"})
    own = FREEZER / cluster.folder.name  # it stands for the machine's
    own.mkdir()
    (cluster.folder / "freezer").symlink_to(own)
    (cluster.etc / "cgroup.conf").write_text(f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={cluster.folder}\n")
    try:
        with cluster:
            script = "setsid -f sh -c 'echo $SLURM_JOB_ID $$; exec sleep 600'; sleep 600"
            job, pid = map(int, cluster.popen("srun", "sh", "-c", script).stdout.readline().split())
            assert Owners(daemon_uid=-1).of([pid]) == {pid: Owner(job)}  # no slurmstepd has that user
    finally:
        remove(own)
