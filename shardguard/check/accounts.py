"""The part of `check` that asks Slurm's accounting: do the exemptions cover what their author meant?"""

from __future__ import annotations

import difflib
import os
from collections.abc import Collection, Sequence

from ..errors import SlurmError
from ..settings import Settings
from ..slurm import command
from ..slurm.site import Site
from ..text import quote
from .findings import Findings

MOST_SHOWN = 20
WITHOUT_SLURMDBD = {"exempt_accounts": "any user can name any account", "exempt_qos": "no job has a QOS"}


def _show(site: Site, *what: str) -> set[str]:
    """The one column that sacctmgr is asked for. Slurm keeps the names of accounts and QOS in lower case."""
    output = command.run(site.timeout, "sacctmgr", "--noheader", "--parsable2", "show", *what)
    return set(output.lower().splitlines())


def _unlisted(key: str, given: Sequence[str], known: Collection[str], findings: Findings) -> None:
    for name in given:
        if name.lower() not in known:
            nearest = difflib.get_close_matches(name.lower()[:80], known, 1)
            hidden = "; if PrivateData may hide it, run this as root" if os.geteuid() else ""
            advice = f"; did you mean {nearest[0]}?" if nearest else hidden
            findings.warn("settings", f"{key}= names {quote(name)}, which Slurm's accounting lacks{advice}")


def _accounts(site: Site, cluster: str, given: Sequence[str], findings: Findings) -> None:
    associations = ("associations", f"cluster={cluster}", "format=Account")
    known, exempt = _show(site, *associations), set(map(str.lower, given))
    _unlisted("exempt_accounts", given, known, findings)
    for name in sorted(exempt & known):
        if capped := sorted(_show(site, *associations, f"account={name}", "WithSubAccounts") - exempt):
            more = f" and {len(capped) - MOST_SHOWN} more" if len(capped) > MOST_SHOWN else ""
            findings.warn(
                "settings",
                f"exempt_accounts= names {quote(name)}, but not its sub-accounts, whose jobs are capped; "
                f"to exempt them, add {','.join(capped[:MOST_SHOWN])}{more}",
            )


def examine(site: Site, settings: Settings, findings: Findings) -> None:
    effects = {f"{key}=": effect for key, effect in WITHOUT_SLURMDBD.items() if getattr(settings, key)}
    keys = " and ".join(effects)
    if not keys or not site.conf:
        return
    if not site.conf.has_slurmdbd:
        findings.warn("settings", f"{keys} cannot work without slurmdbd: {', and '.join(effects.values())}")
        return
    try:
        if settings.exempt_accounts:
            _accounts(site, site.conf.get("ClusterName"), settings.exempt_accounts, findings)
        if settings.exempt_qos:
            _unlisted("exempt_qos", settings.exempt_qos, _show(site, "qos", "format=Name"), findings)
    except SlurmError as error:
        findings.warn("settings", f"cannot check {keys} from this machine: {error}")
