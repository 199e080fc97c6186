"""Gives a daemon or a client its own /run, in a mount namespace.

Under auth/slurm and in configless mode, Slurm uses fixed paths in /run. The machine's own /run must stay
untouched. Daemons that shared one would hide faults: a client falls back to the controller's socket.
"""

from __future__ import annotations

import os
import pwd
from pathlib import Path

MOUNT = 'mount --no-mtab --bind "$0" /run && exec "$@"'


def wrapper(run_dir: Path, account: pwd.struct_passwd | None = None) -> list[str]:
    """The start of a command line whose program sees `run_dir` as /run. Root can choose an `account`."""
    if os.geteuid() == 0:
        enter = []
        drop = [f"--reuid={account.pw_uid}", f"--regid={account.pw_gid}", "--clear-groups"] if account else []
    else:
        enter = ["--user", "--map-current-user", "--keep-caps"]
        drop = ["--inh-caps=-all", "--ambient-caps=-all"]
    return ["unshare", *enter, "--mount", "sh", "-c", MOUNT, str(run_dir), "setpriv", *drop, "--"]
