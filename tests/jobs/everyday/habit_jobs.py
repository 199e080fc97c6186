"""Runs habits with real `sbatch`, many at a time. Each job has a folder and a simulated card of its own."""

import json
import re
import shutil
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

from shardguard.sandbox.config import Layout
from tests.helpers.simgpu import MIB, SimulatedGpus
from tests.jobs.everyday import habit_tools
from tests.jobs.everyday.apptainer import Apptainer
from tests.jobs.everyday.batch import OFF

MEMORY, SHARDS, CONTEXT = 16384, 4, 700
NODES = 3  # Slurm starts batch jobs about once a second, so the count of shards sets the pace
TIMEOUT, POLL = 300, 0.2  # seconds
OURS = re.compile(r"^(?:\w+: )?shardguard: (.*)\n", re.MULTILINE)


class Run(NamedTuple):
    status: int
    output: str  # without shardguard's lines
    told: list  # those lines
    reports: list  # one from each probe
    peak: int  # the most MiB that the card had in use


class Site:
    """A cluster with the default line. Its TaskProlog, if it has one, prints a file of the job's."""

    def __init__(self, start_cluster, folder, has_task_prolog=False):
        self._folder = folder = Path(tempfile.mkdtemp(dir=folder))
        prolog = folder / "task-prolog"
        prolog.write_text("#!/bin/sh\nexec cat task-prolog.txt\n")
        for path in (folder, prolog):
            path.chmod(0o755)
        self._gpus = SimulatedGpus(folder / "gpus", [MEMORY], context_mib=CONTEXT)
        self.cluster = start_cluster(
            gpus=self._gpus,
            layouts=[Layout.of([("a100", SHARDS)])] * (1 if has_task_prolog else NODES),
            slurm_conf={"TaskProlog": str(prolog) if has_task_prolog else ""},
        )
        self._apptainer, self._apptainer_lock = None, threading.Lock()
        self._queue, self._queue_time, self._queue_lock = [], 0, threading.Lock()

    def _variables(self, habit, folder):
        env = {"HOME": folder, "PWD": folder, "OWN": folder / "libown.so", "OTHER": folder / "libother.so"}
        env["THIS_SHELL"] = habit_tools.shell(habit.shell)
        for tool in habit.needs.split():
            if tool == "apptainer":
                with self._apptainer_lock:
                    self._apptainer = self._apptainer or Apptainer(self.cluster, self._gpus, self._folder)
                env.update(self._apptainer.variables(folder, ["/usr"]))
                env["PATH"] = f"{self._apptainer.bin}:{self.cluster.environment()['PATH']}"
            else:
                env[tool.upper()] = habit_tools.TOOLS[tool]()
        env.update(word.replace("$OWN", str(env["OWN"])).split("=") for word in habit.submitted_with.split())
        return {name: str(value) for name, value in env.items()}

    def _job_folder(self, habit):
        folder = Path(tempfile.mkdtemp(dir=self.cluster.work))
        for path in (*habit_tools.PROGRAMS.glob("*.*"), *habit_tools.preloads().glob("*.so")):
            shutil.copy(path, folder)
        (folder / "job.sh").write_text(f"#!{habit_tools.shell(habit.shell)}\n{habit.script}\n")
        (folder / "task-prolog.txt").write_text(habit.task_prolog + "\n")
        (folder / "reports").mkdir()
        for path in (folder, *folder.iterdir()):
            path.chmod(0o777 if path.is_dir() else 0o755)
        return folder

    def _is_queued(self, job, since):
        """One squeue answers for all the threads."""
        with self._queue_lock:
            if self._queue_time < since:
                self._queue_time = time.monotonic()
                queue = self.cluster.run("squeue", "-h", "-o", "%i")
                assert queue.returncode == 0, queue.stderr
                self._queue = queue.stdout.split()
            return job in self._queue

    def _wait(self, job):
        """Gives the exit status, or the negative signal. A job that hangs is cancelled."""
        deadline = time.monotonic() + TIMEOUT
        while True:
            since = time.monotonic()
            time.sleep(POLL)
            if not self._is_queued(job, since):
                break
            if since > deadline:
                self.cluster.cancel(job)
        shown = self.cluster.run("scontrol", "show", "job", job).stdout
        status, signal = re.search(r" ExitCode=(\d+):(\d+)", shown).groups()
        return int(status) or -int(signal)

    def run(self, habit, opted_out):
        folder = self._job_folder(habit)
        gpus = SimulatedGpus(folder / "gpus", [MEMORY], context_mib=CONTEXT)
        env = {**gpus.env(), **self._variables(habit, folder), "OPT_OUT": OFF if opted_out else ""}
        submit = ["sbatch", "--parsable", "--gres=shard:1", "-o", "job.out", *[OFF] * opted_out, "job.sh"]
        submitted = self.cluster.run(*submit, env=env, cwd=folder)
        assert submitted.returncode == 0, submitted.stderr
        status = self._wait(submitted.stdout.strip())
        output = (folder / "job.out").read_text(errors="replace").replace(str(folder), "~")
        reports = [json.loads(path.read_text()) for path in (folder / "reports").iterdir()]
        run = Run(status, OURS.sub("", output), OURS.findall(output), reports, gpus.peak() // MIB)
        shutil.rmtree(folder)
        return run
