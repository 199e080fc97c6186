"""Gives a daemon or a client its own /run, in a mount namespace.

Under auth/slurm and in configless mode, Slurm uses fixed paths in /run. The machine's own /run must stay
untouched. Daemons that shared one would hide faults: a client falls back to the controller's socket.
"""

from __future__ import annotations

import os
import pwd
import subprocess
from pathlib import Path

from ..errors import SetupError

MOUNT = 'mount --no-mtab --bind "$0" /run && exec "$@"'


def wrapper(run_dir: Path, account: pwd.struct_passwd | None = None) -> list[str]:
    """The start of a command line whose program sees `run_dir` as /run. Root can choose an `account`."""
    if os.geteuid() == 0:
        ids = [f"--reuid={account.pw_uid}", f"--regid={account.pw_gid}", "--clear-groups"] if account else []
        return ["unshare", "--mount", "sh", "-c", MOUNT, str(run_dir), "setpriv", *ids, "--"]
    unshare = ["unshare", "--user", "--map-current-user", "--keep-caps", "--mount"]
    return [
        *unshare,
        "sh",
        "-c",
        MOUNT,
        str(run_dir),
        "setpriv",
        "--inh-caps=-all",
        "--ambient-caps=-all",
        "--",
    ]


def check(run_dir: Path) -> None:
    """Raises SetupError where mount namespaces are not allowed."""
    try:
        result = subprocess.run([*wrapper(run_dir), "true"], capture_output=True, text=True, errors="replace")
        cause = result.stderr.strip() if result.returncode else ""
    except OSError as error:
        cause = f"cannot run unshare: {error.strerror}"
    if cause:
        raise SetupError(f"the sandbox needs mount namespaces for auth/slurm and configless mode: {cause}")
