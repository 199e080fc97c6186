"""Debian chroots, kept in the tests' cache: other Slurm releases, and machines with nothing installed."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

from tests.helpers.cache import cache_dir

# What a chroot needs to reach the same package mirrors as its host.
HOST_FILES = ("/etc/resolv.conf", "/etc/hosts", "/etc/ssl/certs/ca-certificates.crt")
HOST_VARIABLES = ("PIP_CERT", "PIP_INDEX_URL", "SSL_CERT_FILE", "http_proxy", "https_proxy", "no_proxy")

# The mounts live in a namespace of their own, so they end with the command, however it ends.
ENTER = """
set -e
mount --bind "$0" "$0"
mount -t proc proc "$0/proc"
mount --rbind /dev "$0/dev"
mount --rbind /sys "$0/sys"
mount -t tmpfs -o mode=755 tmpfs "$0/run"
cd "$0"
pivot_root . mnt
umount -l /mnt
exec "$@"
"""


def make(release, name=None):
    """The root of a minimal Debian `release`, with a current package list."""
    if os.geteuid() != 0:
        raise SystemExit("making a chroot needs root")
    root = cache_dir("chroots") / (name or release)
    with open(f"{root}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / "ready").exists():
            shutil.rmtree(root, ignore_errors=True)
            bootstrap = ["debootstrap", "--variant=minbase", "--include=ca-certificates", release, root]
            subprocess.run(bootstrap, check=True, stdout=subprocess.DEVNULL)
            (root / "usr/sbin/policy-rc.d").write_text("#!/bin/sh\nexit 101\n")  # packages start no service
            (root / "usr/sbin/policy-rc.d").chmod(0o755)
            (root / "etc/dpkg/dpkg.cfg.d/throwaway").write_text("force-unsafe-io\n")
            # A mirror may hold a snapshot of sid, whose index expires in a week. Its signature is checked.
            (root / "etc/apt/apt.conf.d/snapshot").write_text('Acquire::Check-Valid-Until "false";\n')
            run(root, "apt-get update -qq", check=True)
            (root / "ready").touch()
    return root


def run(root, script, wrapper=(), **options):
    """Runs a shell script inside the chroot, as root. `wrapper` starts the command line, outside it."""
    for path in filter(os.path.exists, HOST_FILES):
        shutil.copyfile(path, f"{root}{path}")
    env = {name: os.environ[name] for name in HOST_VARIABLES if name in os.environ}
    env["SHARDGUARD_TEST_QUICK"] = os.environ.get("SHARDGUARD_TEST_QUICK", "")
    env.update(PATH="/usr/sbin:/usr/bin:/sbin:/bin", HOME="/root", LANG="C.UTF-8")
    env.update(DEBIAN_FRONTEND="noninteractive")
    command = [*wrapper, "unshare", "--mount", "sh", "-c", ENTER, root, "sh", "-ec", script]
    return subprocess.run(command, env=env, **options)


def copy_checkout(root, folder="/srv/shardguard"):
    """Copies the files that git would keep, as they are now, over `folder` in the chroot."""
    checkout, target = Path(__file__).parents[2], Path(f"{root}{folder}")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(listing, cwd=checkout, check=True, stdout=subprocess.PIPE).stdout.split(b"\0")
    for old in target.glob("*/"):
        if old.name not in (".venv", "build") and old.is_dir():
            shutil.rmtree(old)
    for name in map(os.fsdecode, filter(None, names)):
        if (checkout / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(checkout / name, target / name)
    return folder
