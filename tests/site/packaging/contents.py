"""What every way of installing must give."""

import subprocess

from tests.cluster.shorthand import slurm_release

PUBLIC_FILES = {
    "bin/shardguard",
    "lib/slurm/spank_shardguard.so",
    "lib/shardguard/libshardguard.so",
    "lib/systemd/system/shardguard-watch.service",
    "share/bash-completion/completions/shardguard",
    "share/man/man1/shardguard.1",
    "share/man/man8/spank_shardguard.8",
    "share/shardguard/10-shardguard.conf",
    "share/shardguard/shardguard.dashboard.json",
    "share/shardguard/shardguard.rules.yml",
    "share/shardguard/shardguard-login.sh",
    "share/shardguard/acceptance/checks.py",
    "share/shardguard/acceptance/src/fill.py",
    "share/shardguard/containers/apptainer/bin/singularity",
    "share/shardguard/containers/enroot/60-shardguard.sh",
}
# After `shardguard`: a real job, on one of 4 shards of a 16 GiB GPU, that prints its cap.
JOB = ["sandbox", "--", "srun", "--gres=shard:1", "printenv", "SHARDGUARD_LIMIT_MB"]


def files_under(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def assert_complete(prefix):
    assert PUBLIC_FILES <= {name.removesuffix(".gz") for name in files_under(prefix)}


def assert_caps_a_job(prefix):
    run = subprocess.run([prefix / "bin/shardguard", *JOB], cwd="/", capture_output=True, text=True)
    assert run.stdout.split()[-1:] == ["3584"], run.stderr
    assert "Building" not in run.stderr


def slurm_releases():
    """This machine's, and the lowest number that a later one could have."""
    year, month = slurm_release()
    return f"{year}.{month:02d}", f"{year}.{month + 1:02d}"
