"""Empty files in `STATE_DIR/NODE` whose times the agent and `watch` go by, so that nothing is done twice."""

from __future__ import annotations

import contextlib
import os
import time

from . import writes

WATCHED = "watched"  # `watch` renews it while it reads the cards
NEVER = float("inf")


def told(job_id: int, kind: str) -> str:
    """The job has had a message of that kind."""
    return f"jobs/{job_id}/told.{kind}"


def age(node_dir: str, name: str) -> float:
    with contextlib.suppress(OSError):
        return abs(time.time() - os.lstat(f"{node_dir}/{name}").st_mtime)
    return NEVER


def drop(node_dir: str, name: str) -> None:
    with contextlib.suppress(OSError), writes.own_folder(node_dir) as node:
        os.unlink(name, dir_fd=node)


def renew(node_dir: str, name: str) -> None:
    """Does nothing for another user than slurmd's, or on a full disk."""
    with contextlib.suppress(OSError), writes.own_folder(node_dir) as node:
        writes.replace_file(node, name, b"")
