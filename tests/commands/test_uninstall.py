"""`shardguard uninstall` and `make uninstall`, beside a cluster that uses the installation."""

import pytest

from tests.commands.running import copy_of, hold
from tests.helpers.clusters import CHECKOUT, wait_for


@pytest.fixture
def copy(cluster, public_path):
    """An installation that the cluster's line enables."""
    copy = copy_of(cluster.installation, public_path)
    (cluster.etc / "plugstack.conf").write_text(copy.plugstack_line(f"state_dir={cluster.state_dir}\n"))
    return copy


@pytest.fixture(params=["command", "make"])
def uninstall(request, cluster, copy):
    make = ["make", "-sC", CHECKOUT, "uninstall", f"PREFIX={copy.prefix}"]
    command = make if request.param == "make" else [copy.command, "uninstall"]
    return lambda **env: cluster.run(*command, user="root", env=env)


def test_it_refuses_until_the_line_is_gone_and_the_shard_jobs_have_ended(cluster, copy, uninstall):
    job = hold(cluster, "--gres=shard:1")
    hold(cluster)  # without shards, it needs no file of the installation
    line = f"remove the line at {cluster.etc}/plugstack.conf:1"
    assert f"First {line}, and let these shard jobs end: {job}. " in uninstall().stderr

    cluster.configure("")
    hold(cluster, "--gres=shard:1")  # of another installation
    result = uninstall()
    assert result.returncode and f"First let these shard jobs end: {job}. " in result.stderr
    assert copy.plugin.exists() and copy.guard.exists()

    cluster.cancel(job)
    wait_for(lambda: not cluster.running(f"[{job}.batch]"))
    assert "Removed from" in uninstall().stdout
    assert not [path for path in copy.prefix.rglob("*") if path.is_file()]


def test_it_can_be_forced_and_jobs_then_run_uncapped(cluster, copy, uninstall):
    assert uninstall(SHARDGUARD_FORCE="0").returncode and copy.plugin.exists()
    assert uninstall(SHARDGUARD_FORCE="1").returncode == 0 and not copy.library.exists()
    assert "SHARDGUARD_FRACTION" not in cluster.srun("--gres=shard:1").env


def test_a_dry_run_removes_nothing_and_a_packages_files_are_left_to_its_manager(cluster, copy):
    dry_run = [copy.command, "uninstall", "--dry-run"]
    assert cluster.run(*dry_run, user="root").returncode == 3
    cluster.configure(None)
    copy.simulator.mkdir()
    assert cluster.run(*dry_run, user="root").returncode == 0
    assert "remove that package" in cluster.run(copy.command, "uninstall", user="root").stderr
    assert copy.plugin.exists()


def test_an_optional_line_alone_does_not_stop_apt_from_dropping_the_package_for_a_new_slurm(cluster, copy):
    copy.simulator.mkdir()
    script = (CHECKOUT / "packaging/deb/prerm").read_text().replace("/usr/bin/shardguard", str(copy.command))
    script = script.replace("deb-systemd-invoke", ":").replace("/usr/lib/shardguard", str(copy.library))

    def prerm(action):
        return cluster.run("sh", "-c", script, "prerm", action, user="root")

    result = prerm("remove")
    assert result.returncode == 0 and "plugstack.conf:1 caps nothing" in result.stderr
    job = hold(cluster, "--gres=shard:1")
    assert (prerm("remove").returncode, prerm("upgrade").returncode) == (1, 0)
    cluster.cancel(job)
    (cluster.etc / "plugstack.conf").write_text(f"required {copy.plugin}\n")
    result = prerm("remove")
    assert result.returncode and "First remove the line at" in result.stderr
