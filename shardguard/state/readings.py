"""`STATE_DIR/NODE/jobs/ID/readings`: what the cards have shown of a job. Only root can read or write it.

monitor/service.py adds each reading. The file goes with the job's folder, whose lifetime it describes.

    shardguard-readings 1 COUNT LAST GAP
    INDEX MEMORY TOTAL JOB PROCS PEAK PROCESS_PEAK UUID     for each GPU on which the job had a process
"""

from __future__ import annotations

import posix
import time

from ..plan import Gpu
from .job_state import JobState
from .ledger import Summary

HEADER = "shardguard-readings 1 "
LONGEST_PAUSE = 10  # seconds; a longer time without a reading is a gap
FEWEST = 3  # readings, from which alone a peak is judged


class Readings:
    def __init__(self, count: int = 0, last: int = 0, has_gap: bool = False) -> None:
        self.count = count
        self.last = last  # the time of the last one, or of the folder's making
        self.has_gap = has_gap  # also where a reading may have missed a process of the job
        self.gpus: dict[str, Summary] = {}  # by Slurm's index; `gpu.job` is 0 on a GPU that is not the job's

    def suffice(self, alone: bool) -> bool:
        """Whether none was missed since the folder was made. `alone` is for a job without a ledger."""
        is_current = abs(time.time() - self.last) <= LONGEST_PAUSE
        return is_current and not self.has_gap and (self.count >= FEWEST or not alone)

    def add(self, when: float, seen: list[Summary], is_complete: bool) -> None:
        self.has_gap |= not is_complete or abs(when - self.last) > LONGEST_PAUSE
        self.count, self.last = self.count + 1, int(when)
        for now in seen:
            old = self.gpus.get(now.gpu.id, now)
            gpu = now.gpu.changed(procs=max(old.gpu.procs, now.gpu.procs))
            self.gpus[gpu.id] = Summary(gpu, max(old.peak, now.peak), max(old.process_peak, now.process_peak))

    def encode(self) -> bytes:
        lines = [f"{HEADER}{self.count} {self.last} {self.has_gap:d}\n"]
        for index, one in self.gpus.items():
            share = f"{one.gpu.memory} {one.gpu.total} {one.gpu.job} {one.gpu.procs}"
            lines.append(f"{index} {share} {one.peak} {one.process_peak} {one.gpu.uuid}\n")
        return "".join(lines).encode()


def load(state: JobState) -> Readings:
    """Never raises. Call it as root, before the folder goes."""
    try:
        if not state.has("readings"):
            with open(state.open("lock", posix.O_RDONLY), "rb", 0) as lock:
                return Readings(last=int(posix.fstat(lock.fileno()).st_mtime))
        with open(state.open("readings", posix.O_RDONLY), "rb", 0) as file:
            first, *lines = file.read().decode().splitlines()
        count, last, gap = map(int, first.removeprefix(HEADER).split())
        readings = Readings(count, last, bool(gap))
        for index, *numbers, uuid in (line.split(" ") for line in lines):
            memory, total, job, procs, peak, process_peak = map(int, numbers)
            gpu = Gpu(index, uuid, memory, total, job, job, procs)
            readings.gpus[index] = Summary(gpu, peak, process_peak)
    except (OSError, ValueError):
        return Readings(has_gap=True)
    return readings
