"""Jobs that hold simulated GPU memory, and the service that watches them."""

import itertools
import os
import subprocess
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from shardguard.sandbox.cluster import free_ports
from shardguard.state import readings
from shardguard.state.job_state import JobState
from tests.cluster.shorthand import slurm_release
from tests.helpers.clusters import ESCAPE, PYTHON, wait_for
from tests.helpers.simgpu.test_cards import HOLDER

INTERVAL = 0.2
_numbers = itertools.count()


def fetch(port, path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return direct.open(f"http://127.0.0.1:{port}{path}", timeout=10).read().decode()


def as_sites_run_it(**slurm_conf):
    """A cluster's options for Slurm's rate limit and auth/slurm, where the release has them."""
    if slurm_release() < (23, 11):
        return {"slurm_conf": slurm_conf}
    return {"slurm_conf": {"SlurmctldParameters": "rl_enable", **slurm_conf}, "auth": "slurm"}


def kept(cluster, job):
    node = os.open(cluster.state_dir / "n1", os.O_RDONLY)
    try:
        return readings.load(JobState(node, int(job)))
    finally:
        os.close(node)


def after_readings(cluster, job, count=2):
    """After two, the first poll that began since this call has also told and logged all that it would."""
    enough = kept(cluster, job).count + count
    return wait_for(lambda: (now := kept(cluster, job)).count >= enough and now)


class Holder:
    """An srun whose task has escaped with no variable but `keep`, and holds `mib` until `release`."""

    def __init__(self, cluster, mib, *flags, keep='CUDA_VISIBLE_DEVICES="$CUDA_VISIBLE_DEVICES"', user=None):
        self.cluster = cluster
        self._errors = cluster.work / f"holder-{next(_numbers)}.err"
        script = f'echo $SLURM_JOB_ID $$; exec env -i {ESCAPE} LD_LIBRARY_PATH="$LD_LIBRARY_PATH" {keep} "$@"'
        command = ["srun", "-u", *flags, "sh", "-c", script, "sh", PYTHON, "-c", HOLDER, str(mib)]
        with self._errors.open("w") as errors:
            self.srun = cluster.popen(*command, stdin=subprocess.PIPE, stderr=errors, user=user)
        self.id, self.pid = map(int, self.srun.stdout.readline().split())
        assert self.srun.stdout.readline().strip() == "0", self.told

    @property
    def told(self):
        return self._errors.read_text(errors="replace")

    @property
    def state(self):
        listing = ["squeue", "-h", "--states=all", "-j", str(self.id), "-o", "%T"]
        return self.cluster.run(*listing, user="root").stdout.strip()

    def release(self):
        self.srun.communicate(timeout=30)


def parse_metrics(text):
    """{(name, labels' values...): value}, with short names, and the labels sorted by name."""
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {
        (s.name.removeprefix("shardguard_"), *(value for _, value in sorted(s.labels.items()))): s.value
        for s in samples
    }


class Watch:
    def __init__(self, cluster, *arguments, inside=()):
        """`inside` is the start of a command line that runs it."""
        (self.port,) = free_ports(1)
        self._log = cluster.work / f"watch-{next(_numbers)}.log"
        command = [cluster.installation.command, "watch", f"--interval={INTERVAL}", f"--listen={self.port}"]
        with self._log.open("w") as log:
            self.process = cluster.popen(*inside, *command, *arguments, user="root", stderr=log)
        self.logged("event=start")
        wait_for(self.metrics)

    @property
    def log(self):
        return self._log.read_text()

    def logged(self, text):
        """Waits for a line with this text in it."""

        def find():
            assert self.process.poll() is None, self.log
            return next((line for line in self.log.split("\n") if text in line), None)

        return wait_for(find)

    def scrape(self):
        return fetch(self.port, "/metrics")

    def metrics(self):
        return parse_metrics(self.scrape())

    def after_polls(self, count):
        """The metrics once that many further polls have ended."""
        key = ("last_poll_timestamp_seconds",)
        metrics = self.metrics()
        for _ in range(count):
            metrics = wait_for(lambda old=metrics: (new := self.metrics())[key] != old[key] and new)
        return metrics

    def stop(self):
        self.process.terminate()
        self.process.communicate(timeout=30)
        assert "Traceback" not in self.log, self.log
        return self.process.returncode
