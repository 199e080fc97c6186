"""The accounts and the QOS that slurmdbd lists. Slurm keeps their names in lower case."""

from __future__ import annotations

from collections.abc import Mapping

from .command import run


def _rows(timeout: float, *what: str) -> list[list[str]]:
    output = run(timeout, "sacctmgr", "--noheader", "--parsable2", "show", *what)
    return [line.lower().split("|") for line in output.split("\n") if line]


def parents(timeout: float, cluster: str) -> dict[str, str]:
    """Each account's parent, from 'optics|science'. That of root, and of a user's association, is empty."""
    found: dict[str, str] = {}
    for account, *rest in _rows(timeout, "associations", f"cluster={cluster}", "format=Account,ParentName"):
        found[account] = found.get(account) or "".join(rest)
    return found


def below(account: str, parents: Mapping[str, str]) -> list[str]:
    """Its sub-accounts, at every depth."""
    children: dict[str, list[str]] = {}
    for child, parent in parents.items():
        children.setdefault(parent, []).append(child)
    found = children.pop(account, [])
    for child in found:
        found += children.pop(child, [])
    return sorted(found)


def qos(timeout: float) -> list[str]:
    return [row[0] for row in _rows(timeout, "qos", "format=Name")]
