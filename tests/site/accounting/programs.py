"""slurmdbd and MariaDB, unpacked into the tests' cache; on Debian 13 also Slurm's NVML plugin and Prometheus.

Nothing is installed: the packages would start servers, and the plugin's would bring NVIDIA's driver.
"""

import re
import subprocess
from pathlib import Path

from tests.helpers import debs
from tests.helpers.prepared import prepared

WITH_DEPENDENCIES = ("slurmdbd", "slurm-wlm-mysql-plugin", "mariadb-server-core", "mariadb-client-core")
FETCH = ("install", "--download-only", "--reinstall", "--no-install-recommends", *WITH_DEPENDENCIES)


def _apt(folder, suite, *arguments):
    """apt-get, with package lists of its own for a `suite` of the machine's mirror."""
    mirror = re.search(r"^deb (\S+)", Path("/etc/apt/sources.list").read_text(), re.MULTILINE)[1]
    state = folder / "apt" / suite.split()[0]
    options = {
        "Dir::Etc::SourceList": state / "sources.list",
        "Dir::Etc::SourceParts": "/dev/null",
        "Dir::State::Lists": state / "lists",
        "Dir::Cache": state,
        "Dir::Cache::Archives": folder,
        "APT::Sandbox::User": "root",
    }
    command = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in options.items())]
    if not state.exists():
        (state / "lists").mkdir(parents=True)
        (state / "sources.list").write_text(f"deb {mirror} {suite}\n")
        subprocess.run([*command, "update"], check=True)
    subprocess.run([*command, *arguments], cwd=folder, check=True)


def _unpack(folder):
    folder.mkdir()
    trixie = "trixie main contrib"
    _apt(folder, trixie, *FETCH)
    _apt(folder, trixie, "download", "slurm-wlm-nvml-plugin", "prometheus")
    for package in folder.glob("libmariadb3_*.deb"):  # slurmdbd crashes with Debian 13's 11.8.9
        package.unlink()
    _apt(folder, "bookworm main", "download", "libmariadb3")
    debs.extract(folder)


def _unpack_the_machines_own(folder):
    folder.mkdir()
    options = (f"-oDir::Cache::Archives={folder}", "-oAPT::Sandbox::User=root", "-oDebug::NoLocking=1")
    subprocess.run(["apt-get", "-qq", *options, *FETCH], check=True)
    debs.extract(folder)


def have_nvml_plugin():
    return 'VERSION_ID="13"' in Path("/etc/os-release").read_text()


def usr():
    """The folder that has their bin, sbin and lib."""
    if have_nvml_plugin():
        return prepared("accounting-1", _unpack) / "usr"
    release = subprocess.check_output(["dpkg-query", "-Wf${Version}", "slurmctld"], text=True)
    return prepared(f"slurmdbd-{release}", _unpack_the_machines_own) / "usr"
