"""What `shardguard check` says of the layers."""

import shutil

import pytest

from tests.commands.test_check import found, write_plugstack

PYXIS = "{line}\noptional /opt/spank_pyxis.so\n"


def test_a_line_with_fewer_layers_is_told_what_it_misses_and_the_default_is_not(cluster):
    cluster.configure("layers=env,python")
    told = found(cluster, "ok")
    assert "only env, python: without driver, a job's processes can pass its budget together" in told
    assert "without view" in told and "Remove layers= to have them all" in told
    cluster.configure("")
    assert "without" not in found(cluster, "ok") and not found(cluster, "warning")


@pytest.mark.parametrize(
    ("name", "mode", "works"),
    [("60-shardguard.sh", 0o755, True), ("60-shardguard.sh", 0o644, False), ("60-shardguard", 0o755, False)],
)
def test_pyxis_gets_a_warning_until_enroot_runs_the_hook(
    cluster, installation, public_path, name, mode, works
):
    hooks, env = public_path / "hooks.d", {"ENROOT_SYSCONF_PATH": str(public_path)}
    hooks.mkdir(mode=0o755)
    write_plugstack(cluster, PYXIS)
    hook = installation.prefix / "share/shardguard/containers/enroot/60-shardguard.sh"
    assert f"hold a pyxis container; link {hook} into" in found(cluster, "warning", env=env)
    shutil.copy(hook, hooks / name)
    (hooks / name).chmod(mode)
    assert ("pyxis" not in found(cluster, "warning", env=env)) == works


def test_pyxis_needs_no_hook_without_the_library(cluster):
    write_plugstack(cluster, PYXIS.replace("{line}", "{line} layers=env,python"))
    assert not found(cluster, "warning")


@pytest.mark.parametrize(
    ("plugin", "dirs", "state_dir", "hidden_by"),
    [
        ("job_container/tmpfs", "", "/dev/shm/shardguard", "/dev/shm"),
        ("job_container/tmpfs", "", "/tmp/shardguard", "/tmp"),
        ("job_container/tmpfs", "Dirs=/tmp,/var/tmp", "/var/tmp/shardguard", "/var/tmp"),
        ("job_container/tmpfs", "Dirs=/tmp", "/dev/shm/shardguard", ""),
        ("job_container/tmpfs", "", "/run/shardguard", ""),
        ("job_container/none", "", "/dev/shm/shardguard", ""),
    ],
)
def test_a_state_dir_that_jobs_cannot_see_is_named(cluster, public_path, plugin, dirs, state_dir, hidden_by):
    files = {
        "slurm.conf": f"Include {cluster.etc}/slurm.conf\nJobContainerType={plugin}\n",
        "job_container.conf": f"BasePath=/var/spool/jobs {dirs}\n",
    }
    for name, text in files.items():
        (public_path / name).write_text(text)
        (public_path / name).chmod(0o644)
    cluster.configure(f"layers=env,python,driver state_dir={state_dir}")
    draft = ["--plugstack", cluster.etc / "plugstack.conf"]
    faults = found(cluster, "fault", *draft, env={"SLURM_CONF": str(public_path / "slurm.conf")})
    assert f"move state_dir out of {hidden_by}" in faults if hidden_by else "hides" not in faults
