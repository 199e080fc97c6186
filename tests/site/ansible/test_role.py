"""Real Ansible takes a fresh Debian 12 chroot through each stage. The tests run in order and share it.

systemd does not run in a chroot, so units are really enabled, but Ansible skips their starts and restarts.
"""

import json
import re
import shutil
import subprocess

import pytest

from tests.helpers import chroots
from tests.helpers.clusters import CHECKOUT

PLUGSTACK, OTHER_LINE = "etc/slurm/plugstack.conf", "optional /opt/spank_other.so\n"
LINE = "optional /usr/local/lib/slurm/spank_shardguard.so"
INSTALL = "apt-get install -y -qq --no-install-recommends"
PREPARE = f"""
{INSTALL} ansible-core python3-apt systemd procps munge slurmd slurmctld slurm-client >/dev/null
mkdir /srv/control && tar -xf /srv/shardguard.tar.gz -C /srv/control --strip-components=1
"""
UPGRADE_SLURM = f"""
echo "deb $(cut -d' ' -f2 /etc/apt/sources.list | head -1) trixie main" >>/etc/apt/sources.list
echo 'APT::Default-Release "bookworm";' >/etc/apt/apt.conf.d/release
apt-get update -qq && {INSTALL} -t trixie systemd slurmd slurmctld slurm-client libslurm-dev >/dev/null
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder, dist = chroots.make("bookworm", "ansible"), tmp_path_factory.mktemp("dist")
    try:
        subprocess.run(["make", "-s", "dist", f"DIST={dist}"], cwd=CHECKOUT, check=True, capture_output=True)
        shutil.copy(*dist.glob("*.tar.gz"), folder / "srv/shardguard.tar.gz")
        chroots.run(folder, PREPARE, check=True)
        (folder / PLUGSTACK).write_text(OTHER_LINE)
        yield folder
    finally:
        shutil.rmtree(folder)


def play(root, stage, flags="", **more):
    variables = {"stage": stage, "sdist": "/srv/shardguard.tar.gz", "gpu_node": True, **more}
    (root / "srv/variables.json").write_text(json.dumps({f"shardguard_{k}": v for k, v in variables.items()}))
    script = "cd /srv/control/packaging/ansible; SYSTEMD_OFFLINE=1 ansible-playbook -i localhost, -c local "
    script += f"-e @/srv/variables.json -e ansible_python_interpreter=/usr/bin/python3 {flags} shardguard.yml"
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return chroots.run(root, script, text=True, **pipes)


def twice(root, stage, **more):
    """Gives the handlers that the first run called. The second must change nothing."""
    first, second = play(root, stage, **more), play(root, stage, **more)
    assert (first.returncode, second.returncode) == (0, 0), first.stdout + second.stdout
    assert "changed=0" not in first.stdout
    assert "changed=0" in second.stdout and "RUNNING HANDLER" not in second.stdout, second.stdout
    return re.findall(r"RUNNING HANDLER \[shardguard : (.*)\].*\n(?!skipping)", first.stdout)


def cap(root):
    """Of a real step, on a sandbox with the installed plugin and the settings that the role wrote."""
    settings = " ".join((root / PLUGSTACK).read_text().splitlines()[0].split()[2:])
    script = f"/usr/local/bin/shardguard sandbox --simulate --settings '{settings} gpu_memory=16G' -- "
    script += "srun --gres=shard:1 sh -c 'echo ${SHARDGUARD_LIMIT_MB:-none}'"
    result = chroots.run(root, script, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()[-1]


def test_a_dry_run_of_a_bare_host_passes_and_installs_nothing(root):
    result = play(root, "report", "--check")
    assert result.returncode == 0, result.stdout
    assert not list(root.glob("usr/local/*/shardguard"))


def test_installing_enables_nothing(root):
    assert twice(root, "installed") == []
    assert (root / "usr/local/lib/slurm/spank_shardguard.so").exists()
    assert (root / PLUGSTACK).read_text() == OTHER_LINE


@pytest.mark.parametrize(
    "stage, more, cause",
    [
        ("enforced", {}, "shardguard_stage must be"),
        ("pilot", {}, "needs a list in shardguard_partitions"),
        ("pilot", {"partitions": "debug"}, "needs a list in shardguard_partitions"),
        ("report", {"sdist": "/srv/none"}, "shardguard_sdist must name"),
        ("report", {"settings": "headrom=1G"}, "unknown setting"),
        ("report", {"settings": "mode=enforce"}, "is given twice"),
    ],
)
def test_a_bad_variable_is_named_before_the_line_is_touched(root, stage, more, cause):
    result = play(root, stage, **more)
    assert result.returncode and re.search(f'"(msg|stderr)": "[^"]*{cause}', result.stdout), result.stdout
    assert (root / PLUGSTACK).read_text() == OTHER_LINE


def test_report_starts_the_agent_and_the_monitor_and_caps_nothing(root):
    assert twice(root, "report") == ["Restart slurmd", "Restart shardguard-watch"]
    assert (root / PLUGSTACK).read_text() == f"{LINE} mode=report\n{OTHER_LINE}"
    assert (root / "etc/systemd/system/multi-user.target.wants/shardguard-watch.service").is_symlink()
    assert cap(root) == "none"


def test_later_stages_change_the_line_and_restart_nothing(root):
    assert twice(root, "pilot", partitions=["debug", "short"]) == []
    assert (root / PLUGSTACK).read_text() == f"{LINE} partitions=debug,short\n{OTHER_LINE}"
    assert twice(root, "enforce", ssh_logins=True) == []
    assert (root / "etc/profile.d/shardguard.sh").is_symlink()
    assert cap(root) == "3584"


def test_a_slurm_upgrade_leads_to_one_rebuild(root):
    chroots.run(root, UPGRADE_SLURM, check=True)
    assert twice(root, "enforce") == ["Restart slurmd", "Restart shardguard-watch"]
    assert "24.11" in (root / "usr/local/lib/shardguard/build.json").read_text()
    assert cap(root) == "3584"


def test_removal_leaves_nothing(root):
    assert twice(root, "removed") == ["Restart slurmd to end the agent"]
    assert (root / PLUGSTACK).read_text() == OTHER_LINE
    assert [path for top in ("etc", "usr/local") for path in (root / top).rglob("*shardguard*")] == []
