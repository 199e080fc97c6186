"""`make deb` and `make rpm`."""

import importlib.util
import json
import platform
import shlex
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from shardguard.commands.parser import VERSION
from tests.helpers import chroots
from tests.helpers.quick import slow
from tests.site.packaging.contents import JOB, assert_complete, files_under, slurm_releases

APT = "apt-get -y -qq --no-install-recommends"
each_choice_of_packages = pytest.mark.parametrize("packages", ["pip", pytest.param("system", marks=slow)])


def output(*command):
    return subprocess.check_output(command, text=True)


@pytest.fixture(scope="module")
def built(checkout, tmp_path_factory):
    made = {}

    def build(kind, packages):
        if (kind, packages) not in made:
            dist = tmp_path_factory.mktemp(kind)
            checkout.make(kind, f"DIST={dist}", f"PACKAGES={packages}", umask=0o077)
            (made[kind, packages],) = dist.iterdir()
        return made[kind, packages]

    return build


def assert_sound(root):
    """Of an unpacked package."""
    assert [path.name for path in root.iterdir()] == ["usr"]  # so nothing is enabled under /etc
    assert_complete(root / "usr")
    assert not [
        name for name in files_under(root) if ".wants/" in name or "plugstack" in Path(name).parent.name
    ]
    conf = root / "usr/share/shardguard/10-shardguard.conf"
    assert conf.read_text() == "optional /usr/lib/slurm/spank_shardguard.so\n"
    manifest = json.loads((root / "usr/lib/shardguard/build.json").read_text())
    assert manifest["slurm"].startswith(slurm_releases()[0])
    assert {stat.S_IMODE(path.stat().st_mode) for path in root.rglob("*") if path.is_file()} == {0o644, 0o755}
    # Jobs cannot write byte code, so what is there must still match its source's time.
    source = root / "usr/lib/shardguard/python/shardguard/plan.py"
    header = Path(importlib.util.cache_from_source(source)).read_bytes()
    assert header[4] or int.from_bytes(header[8:12], "little") == int(source.stat().st_mtime)


@each_choice_of_packages
def test_the_deb_is_tied_to_this_slurm_and_enables_nothing(built, tmp_path, packages):
    deb, (release, later) = built("deb", packages), slurm_releases()
    assert output("dpkg-deb", "-f", deb, "Version").strip() == f"{VERSION}-1+slurm{release}"
    depends = output("dpkg-deb", "-f", deb, "Depends").strip().split(", ")
    assert {f"slurm-wlm-basic-plugins (>= {release})", f"slurm-wlm-basic-plugins (<< {later})"} <= set(
        depends
    )
    assert ("python3-rich (>= 13)" in depends) == (packages == "system")
    subprocess.run(["dpkg-deb", "-x", deb, tmp_path], check=True)
    assert_sound(tmp_path)


def test_a_deb_is_not_tied_to_a_package_that_is_not_this_slurm(checkout, tmp_path):
    result = checkout.make("deb", f"DIST={tmp_path}", "SLURM_PACKAGE=bash", check=False)
    assert result.returncode and f"no bash {slurm_releases()[0]} is installed" in result.stderr
    assert not files_under(tmp_path)


@pytest.fixture(scope="module")
def machine():
    """A minimal Debian of the host's release, with Slurm, and with no Python, pip or compiler."""
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    root = chroots.make(release, f"{release}-packages")
    script = f"""
        ! dpkg -s shardguard 2>/dev/null || {APT} purge --autoremove shardguard
        {APT} install slurmd slurmctld slurm-client munge
    """
    chroots.run(root, script, check=True, stdout=subprocess.DEVNULL)
    return root


@pytest.mark.root
@each_choice_of_packages
def test_the_deb_caps_a_real_job_in_a_clean_chroot_and_purges_cleanly(built, machine, packages):
    def run(script):
        result = chroots.run(machine, script, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout + result.stderr

    assert not run("for each in python3 pip cc; do command -v $each || true; done")
    shutil.copy(built("deb", packages), machine / "tmp/package.deb")
    run(f"{APT} install /tmp/package.deb; rm /tmp/package.deb")
    assert not run("for each in pip pip3 cc; do command -v $each || true; done; dpkg --verify shardguard")
    assert not run("grep -rl shardguard /etc || true; find /etc -name '*shardguard*'")

    assert run(f"shardguard {shlex.join(JOB)} 2>/dev/null").split()[-1] == "3584"
    assert "--gres=shard:a100:3" in run("shardguard sandbox -- shardguard fit 10G")  # which needs rich
    assert "per_process_memory_fraction:0.21875" in run("shardguard demo")

    remove = "sed -i s/^optional/required/ ${SLURM_CONF%/*}/plugstack.conf; exec dpkg --remove shardguard"
    refused = run(f"! shardguard sandbox --user root -- /usr/bin/env PATH=$PATH sh -c '{remove}'")
    assert "First remove the line at" in refused and not run("dpkg --verify shardguard")

    run(
        "touch /usr/lib/shardguard/python/shardguard/hook/__pycache__/caps.cpython-39.pyc"
    )  # as root's job would
    assert "warning" not in run("dpkg --purge shardguard")
    run(f"{APT} autoremove --purge")
    assert not run("find / -xdev -name '*shardguard*'")


@each_choice_of_packages
def test_the_rpm_is_tied_to_this_slurm_and_enables_nothing(built, tmp_path, packages):
    rpm, (release, later) = built("rpm", packages), slurm_releases()
    query = ["rpm", "--dbpath", tmp_path / "db", "-qp", rpm]
    assert rpm.name.startswith(f"shardguard-{VERSION}-1.slurm{release}.")
    requires = output(*query, "--requires").splitlines()
    assert f"(slurm >= {release} with slurm < {later})" in requires
    assert any(each.startswith("libpython3") for each in requires)
    assert ("python3-rich >= 13" in requires) == (packages == "system")
    assert [line.split("(")[0].split()[0] for line in output(*query, "--provides").splitlines()] == [
        "shardguard"
    ] * 2
    assert not {"pip", "enable", "start"} & set(output(*query, "--scripts").split())
    assert set(output(*query, "--qf", "[%{FILEUSERNAME} %{FILEGROUPNAME} ]").split()) == {"root"}

    root = tmp_path / "root"
    root.mkdir()
    with rpm.open("rb") as package:
        archive = subprocess.check_output(["rpm2archive", "-"], stdin=package)
    subprocess.run(["tar", "-xzp", "-C", root], input=archive, check=True)
    assert_sound(root)


def test_the_rpm_refuses_its_removal_but_not_an_upgrade_while_it_is_enabled(built, tmp_path, start_cluster):
    cluster = start_cluster()
    script = output("rpm", "--dbpath", tmp_path / "db", "-qp", built("rpm", "pip"), "--qf", "%{PREUN}")
    script = script.replace("/usr/bin/shardguard", str(cluster.installation.command)).replace(
        "systemctl", ":"
    )
    erase, upgrade = (cluster.run("sh", "-c", script, "preun", left) for left in "01")
    assert (erase.returncode, upgrade.returncode) == (1, 0) and "First remove the line at" in erase.stderr
