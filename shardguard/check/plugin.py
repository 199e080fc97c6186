"""What `check` tests on every machine: the plugstack line, the plugin and its interpreter."""

from __future__ import annotations

import contextlib
import ctypes
import os
import pwd
import re
import stat
import subprocess
from pathlib import Path
from typing import Any

from ..errors import SetupError, ShardguardError
from ..gpus.helper import Helper
from ..installation import Installation
from ..installer.toolchain import hidden_from_users
from ..settings import Settings
from ..slurm import command, library, listing
from ..slurm.library import REBUILD
from ..slurm.site import Site
from .findings import Findings

# They enter the container in their own task_init, after which the host's files are gone.
CONTAINERS = "pyxis|enroot|singularity|apptainer|shifter|sarus|skybox|podman|charliecloud|container"
IMPORT_CFFI = "import sys; sys.path.insert(0, sys.argv[1]); import _cffi_backend"


def stack(site: Site, findings: Findings) -> None:
    line, plugstack = site.line(), site.plugstack
    findings.ok("plugstack", f"{line.where} enables {line.plugin}")
    for ignored in plugstack.ignored:
        report = findings.fault if ignored.is_ours else findings.warn
        report("plugstack", str(ignored))
    for again in plugstack.ours[1:]:
        findings.fault("plugstack", f"{again.where} lists the plugin again, to no effect; keep one line")
    if line.required:
        danger = "after a Slurm upgrade, `required` fails every job and drains nodes"
        findings.warn("plugstack", f"{danger}; write `optional`, with on_error=fail if need be")

    lines = plugstack.lines
    containers = [other for other in lines if re.search(CONTAINERS, Path(other.plugin).name.lower())]
    earlier = [other for other in containers if lines.index(other) < lines.index(line)]
    for other in earlier:
        findings.fault("order", f"{other.where} lists {other.plugin} first; move shardguard's line before it")
    if containers and not earlier:
        findings.ok("order", "it comes before " + ", ".join(Path(other.plugin).name for other in containers))


def _stamp(plugin: Path) -> tuple[int, int]:
    """The release that Slurm finds in the plugin. ctypes.CDLL would insist on finding every symbol."""
    loader = ctypes.CDLL("libdl.so.2")
    dlopen, dlsym, dlerror = loader.dlopen, loader.dlsym, loader.dlerror
    dlopen.restype, dlsym.restype, dlerror.restype = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p
    handle = dlopen(bytes(plugin), os.RTLD_LAZY)
    address = handle and dlsym(ctypes.c_void_p(handle), b"plugin_version")
    if not address:
        raise SetupError(f"Slurm cannot load the plugin: {os.fsdecode(dlerror() or b'')}; {REBUILD}")
    version = ctypes.c_uint32.from_address(address).value
    return version >> 16, version >> 8 & 0xFF


def require_release(site: Site, programs: list[str], findings: Findings) -> None:
    plugin = site.plugin()
    built = "{}.{:02d}".format(*Helper("the plugin", site.timeout).call(lambda: _stamp(plugin)))
    releases = {name: listing.release(site.timeout, name) for name in programs}
    for name, release in releases.items():
        if not release.startswith(built + "."):
            raise SetupError(f"it was built for Slurm {built}, but {name} is {release}; {REBUILD}")
    if releases:
        findings.ok("plugin", f"it was built for Slurm {built}, and this is {releases[programs[0]]}")
    else:
        findings.warn("plugin", f"it was built for Slurm {built}; put Slurm's commands on PATH to compare")


def _files(site: Site, installation: Installation, built: dict[str, str], findings: Findings) -> None:
    hook = installation.packages / "shardguard/hook/site/sitecustomize.py"
    python = [Path(built[key]) for key in ("python", "libpython", "stdlib")]
    needed = [site.plugin(), *installation.loaded, hook, *python]
    for path in needed:
        if closed := hidden_from_users(path):
            raise SetupError(
                f"jobs cannot load {path}, since {closed} is closed to other users; chmod o+rX it"
            )
        if not path.exists():
            raise SetupError(f"{path} is missing; {REBUILD}")
    for path in installation.library.rglob("*"):
        if path.exists() and not path.stat().st_mode & stat.S_IROTH:
            raise SetupError(f"jobs cannot read {path}; run `chmod -R o+rX {installation.library}`")
    for path in dict.fromkeys(part for file in needed for part in (file.resolve(), *file.resolve().parents)):
        status = path.stat()
        open_to_all = status.st_mode & stat.S_IWOTH and not status.st_mode & stat.S_ISVTX
        if open_to_all or status.st_uid not in (0, site.daemon_uid):
            findings.warn("plugin", f"slurmd runs code from {path}, which a user can change; give it to root")
            break


def _try_as_a_user(site: Site, python: str, *arguments: str | Path) -> None:
    options: dict[str, Any] = {"cwd": "/", "env": {}, "timeout": site.timeout}
    if os.geteuid() == 0:
        with contextlib.suppress(KeyError):
            options.update(user="nobody", group=pwd.getpwnam("nobody").pw_gid, extra_groups=[])
    try:
        result = subprocess.run(arguments, capture_output=True, errors="replace", **options)
    except subprocess.TimeoutExpired:
        raise SetupError(f"{python} did not load the policy within {site.timeout:g} s") from None
    if result.returncode:
        said = (result.stdout or result.stderr).strip() or f"it ended with {result.returncode}"
        raise SetupError(f"{python} cannot load the policy: {said.splitlines()[-1]}; {REBUILD}")


def loads(site: Site, installation: Installation, findings: Findings, with_cffi: bool = False) -> None:
    """A step is capped without cffi too, so the health check does not ask for it."""
    built = library.built_for(installation)
    python = built["python"]
    with findings.about("python"):
        _files(site, installation, built, findings)
        # This takes an invented step through the compiled policy.
        _try_as_a_user(site, python, installation.warm_policy, installation.library, "--try")
        if with_cffi:
            _try_as_a_user(site, python, python, "-IBc", IMPORT_CFFI, installation.packages)
        findings.ok("python", f"users can run {python}, and it loads the policy")


def settings(site: Site, findings: Findings) -> Settings:
    try:
        parsed = site.settings()
    except ShardguardError as error:
        raise ShardguardError(f"{site.line().where}: {error}") from None
    findings.ok("settings", " ".join(site.line().words).strip() or "the defaults")
    return parsed


def installed(site: Site, findings: Findings) -> None:
    installation = site.installation()
    names = ("slurmd", "sinfo") if site.conf else ("slurmd",)  # some releases' sinfo -V reads slurm.conf
    with findings.about("plugin"):
        require_release(site, list(filter(command.program, names)), findings)
        if not site.is_draft:
            if "--shardguard" not in command.run(site.timeout, "srun", "--help"):
                raise SetupError("srun does not load it; `srun -vv true` tells why")
            findings.ok("plugin", "srun loads it")
    loads(site, installation, findings, with_cffi=True)
