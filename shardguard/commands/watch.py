"""`shardguard watch`."""

from __future__ import annotations

import argparse
import atexit
import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import prometheus_client

from ..errors import SetupError
from ..monitor import metrics
from ..monitor.events import EventCommand
from ..monitor.overruns import Overruns
from ..monitor.poll import Poller, Snapshot
from ..monitor.service import Service
from ..slurm.site import Site
from ..state import marks
from ..text import plain
from .exits import FAILED, OK, exit_on

LOOPBACK = ("127.0.0.1", 9874)
POLLS_PER_QUERY = 6  # while the same jobs have processes on the GPUs


def log(line: str) -> None:
    print(f"shardguard: {plain(line)}\n", end="", file=sys.stderr, flush=True)  # one write: two threads log


class Watch(Service):
    def __init__(
        self, poller: Poller, overruns: Overruns, textfile: Path | None, hides_names: Callable[[], bool]
    ) -> None:
        super().__init__(poller, overruns, log)
        self._textfile, self._hides_names = textfile, hides_names
        self._latest: list[prometheus_client.Metric] = []
        self.registry = prometheus_client.CollectorRegistry(auto_describe=False)
        self.registry.register(self)

    def collect(self) -> list[prometheus_client.Metric]:
        """A scrape gets the last poll's figures at once, whatever NVML or the controller is doing."""
        return self._latest

    def publish(self, snapshot: Snapshot) -> dict[str, str]:
        counts = self.overruns.seen, self.overruns.cancelled
        self._latest = metrics.families(snapshot, *counts, with_names=not self._hides_names())
        if self._textfile:
            try:  # A reader sees the old file or the new one, whole.
                prometheus_client.write_to_textfile(str(self._textfile), self.registry)
            except OSError as error:
                return {"textfile": f"cannot write {self._textfile}: {error.strerror}"}
        return {}


def _keep_polling(service: Watch, node: str, args: argparse.Namespace) -> NoReturn:
    listen = "none"
    if args.listen or not args.textfile:
        host, port = args.listen or LOOPBACK
        listen = f"{host}:{port}"
        try:
            prometheus_client.start_http_server(port, host, service.registry)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", error)
            raise SetupError(f"cannot listen on {listen}: {cause}; choose another with --listen") from None
    for number in (signal.SIGTERM, signal.SIGINT):
        exit_on(number, OK)
    cancel = f"{args.cancel_after:g}" if args.cancel_after else "never"
    log(f"event=start node={node} interval={args.interval:g} cancel_after={cancel} listen={listen}")
    atexit.register(marks.drop, service.poller.node_dir, marks.WATCHED)  # the agent takes over at once
    while True:
        marks.renew(service.poller.node_dir, marks.WATCHED)
        is_due = service.is_due(set(service.poller.folders().ids()))
        if is_due or time.monotonic() >= service.polled + args.interval:
            service.step()
        time.sleep(min(service.look_again_in(), args.interval / 4))


def run(args: argparse.Namespace) -> int:
    site = Site(args.plugstack, args.timeout)
    if args.cancel_after and os.geteuid() not in (0, site.daemon_uid):
        raise SetupError("--cancel-after needs root, to see and cancel every user's jobs")
    if args.admin_comment and not args.cancel_after:
        raise SetupError("--admin-comment needs --cancel-after, since only a cancellation is written there")
    if args.textfile and (args.textfile.is_dir() or not os.access(args.textfile.parent, os.W_OK)):
        raise SetupError(f"cannot write {args.textfile}; name a file in a folder that exists and is writable")
    poller = Poller(site, args.node, args.tolerance, keep_jobs=args.interval * POLLS_PER_QUERY)
    events = EventCommand(args.on_event, args.timeout, log)
    announce = events.send if args.on_event else lambda event: None
    overruns = Overruns(poller.controller, args.cancel_after, log, announce, args.admin_comment)
    service = Watch(poller, overruns, args.textfile, lambda: not args.publish_names and site.hides_jobs())
    os.umask(0o022)  # node_exporter runs as another user
    with contextlib.closing(events):
        if not args.once:
            _keep_polling(service, poller.node, args)
        service.step()
        if not args.textfile:
            sys.stdout.buffer.write(prometheus_client.generate_latest(service.registry))
        events.finish()
        return FAILED if any(not source.startswith("gpu") for source in service.problems) else OK
