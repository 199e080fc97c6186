"""`shardguard sandbox`."""

from __future__ import annotations

import argparse
import contextlib
import os
import pwd
import shutil
import signal
import sys
from typing import Any

from ..errors import SetupError
from ..sandbox import config, supervisor
from ..sandbox.cluster import Cluster
from ..settings import Settings
from ..text import quote
from . import build
from .arguments import StandIn

TWO_A100 = [StandIn("a100", 4, 16 << 30)] * 2


def _with_sizes(words: list[str], gpus: list[StandIn]) -> list[str]:
    """Stand-ins have no memory, so theirs is a setting, unless the user's settings have that one."""
    sizes: dict[str, int] = {}
    for gpu in gpus:
        if gpu.memory and sizes.setdefault(gpu.type, gpu.memory) != gpu.memory:
            raise SetupError(f"the GPUs of type {gpu.type} have two sizes; give each size a type of its own")
    if not sizes or any(word.startswith("gpu_memory=") for word in words):
        return words
    return [*words, "gpu_memory=" + ",".join(f"{name}:{-(-size >> 20)}M" for name, size in sizes.items())]


def _check_user(name: str) -> None:
    try:
        uid = pwd.getpwnam(name).pw_uid
    except KeyError:
        raise SetupError(f"there is no user {quote(name)} on this machine") from None
    if os.geteuid() not in (0, uid):
        raise SetupError("only root can open the sandbox as another user; leave out --user")


def run(args: argparse.Namespace) -> int:
    gpus = args.gpu or TWO_A100
    if len(gpus) > config.STAND_INS:
        raise SetupError(f"a sandbox's node has at most {config.STAND_INS} GPUs")
    words = _with_sizes(args.settings.split(), gpus)
    if args.simulate and not all(gpu.memory for gpu in gpus):
        raise SetupError("a simulated GPU needs its size: --gpu TYPE:SHARDS:SIZE")
    Settings(words)
    if args.user:
        _check_user(args.user)
    layouts = [config.Layout.of([(gpu.type, gpu.shards) for gpu in gpus])] * args.nodes
    supervisor.adopt_orphans()
    with contextlib.ExitStack() as stack:
        stack.callback(supervisor.end_descendants, 5)  # such as an srun in the shell's background
        installation = stack.enter_context(build.for_sandbox(args, "cffi, prometheus_client, pynvml, rich"))
        sizes = [-(-gpu.memory >> 20) for gpu in gpus if args.simulate]
        options = {"auth": args.auth, "configless": args.configless, "simulated_mib": sizes}
        cluster = stack.enter_context(Cluster(installation, " ".join(words), layouts, **options))
        if not args.program:
            kind = "simulated, and cannot run PyTorch" if args.simulate else "stand-ins"
            example = "take-gpu-memory" if args.simulate else "shardguard explain"
            print(
                f"A throwaway cluster is up, with the partitions gpu and other. Its GPUs are {kind}.\n"
                f"The line is in {cluster.etc}/plugstack.conf; the logs are in {cluster.folder}/log.\n"
                f"Try `srun --gres=shard:1 {example}`. `exit` ends the cluster.",
                file=sys.stderr,
            )
        # Ctrl-C is for the program. It would inherit SIG_IGN, but not a handler.
        signal.signal(signal.SIGINT, lambda *_: None)
        # Without the start-up files, which may point Slurm's commands at the real cluster.
        shell = ["bash", "--norc", "--noprofile"] if shutil.which("bash") else ["sh"]
        terminal: dict[str, Any] = {"stdin": None, "stdout": None, "stderr": None, "start_new_session": False}
        env = {"PS1": "sandbox$ ", "ENV": ""}
        status = cluster.popen(*(args.program or shell), env=env, user=args.user, **terminal).wait()
    return status if status >= 0 else 128 - status
