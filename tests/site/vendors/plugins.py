"""Slurm's gpu/nvml and gpu/rsmi plugins, and AMD's library for the second, unpacked into the tests' cache.

Nothing is installed: the first one's package would bring NVIDIA's driver.
"""

import platform
import subprocess
from pathlib import Path

from tests.helpers import debs
from tests.helpers.prepared import prepared

OWN = {"nvml": "slurm-wlm-nvml-plugin", "rsmi": "slurm-wlm-rsmi-plugin"}


def _output(*command):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout


def _unpack(folder, plugin):
    folder.mkdir()
    if plugin == "nvml":  # it is in contrib
        from tests.site.accounting.programs import _apt

        system = platform.freedesktop_os_release()
        release = "sid" if system["PRETTY_NAME"].endswith("/sid") else system["VERSION_CODENAME"]
        _apt(folder, f"{release} main contrib", "download", OWN[plugin])
    else:
        listed = _output("apt-cache", "depends", "--recurse", "--important", OWN[plugin]).splitlines()
        needed = [name for name in listed if name.startswith(("librocm", "liboam"))]
        download = ["apt-get", "-qq", "-oAPT::Sandbox::User=root", "download", OWN[plugin], *needed]
        subprocess.run(download, cwd=folder, check=True)
    debs.extract(folder)
    for library in list(folder.glob("usr/lib/**/librocm_smi64.so.?")):
        for name in (library.name, "librocm_smi64.so"):  # Slurm opens the second
            (folder / name).symlink_to(library)


def unpacked(plugin):
    """A folder for LD_LIBRARY_PATH, and the value for PluginDir."""
    version = _output("dpkg-query", "-W", "-f", "${Version}", "slurmd")
    folder = prepared(f"gpu-{plugin}-{version}", lambda folder: _unpack(folder, plugin))
    (own,) = folder.glob("usr/lib/*/slurm-wlm")
    return folder, f"{Path('/', own.relative_to(folder))}:{own}"
