"""Shard jobs over jobs that opted out, as medians of alternating runs on an otherwise idle card."""

import contextlib
from statistics import median
from subprocess import PIPE

from tests.hardware import machine
from tests.hardware.runner import ControlFailed
from tests.jobs.everyday.batch import OFF

START_TARGET, STEP_TARGET = 1.05, 1.02
STARTS, BURSTS = 11, 15
WORK = (machine.PROGRAMS / "work.py").read_text()


def alternately(rounds, measure):
    """What `measure(opted_out)` gave for the job, and for its control. They take turns to go first."""
    found = {False: [], True: []}
    for number in range(rounds):
        for opted_out in (False, True) if number % 2 else (True, False):
            found[opted_out].append(measure(opted_out))
    return found[False], found[True]


def compare(figure, what, unit, job, control):
    ratio = median(ours / theirs for ours, theirs in zip(job, control))
    figure(
        f"{what}: {ratio:.3f} times; {median(job):.2f} {unit}, and opted out {median(control):.2f} "
        f"({min(control):.2f} to {max(control):.2f} in {len(control)} runs)"
    )
    return ratio


def failure(opted_out, text):
    return (ControlFailed if opted_out else AssertionError)(text)


def test_a_program_starts_nearly_as_fast_and_its_cuda_calls_are_timed(kernels, node, figure):
    program = machine.nvcc(machine.PROGRAMS / "calls.cu", node.folder / "calls")
    machine.held_by_process(node.gpu)  # with NVML open, the driver does not set the card up for each run

    def measure(opted_out):
        flags = ["--gres=shard:1", *[OFF] * opted_out]
        run = node.cluster.run("srun", *flags, "sh", "-c", 'exec "$0" "$(date +%s%N)"', program)
        if run.returncode:
            raise failure(opted_out, " ".join(run.stderr.split()))
        return {name: float(value) for name, value in (line.split(": ") for line in run.stdout.splitlines())}

    job, control = alternately(STARTS, measure)
    ratios = {
        name: compare(figure, name, "µs", [run[name] for run in job], [run[name] for run in control])
        for name in job[0]
    }
    assert ratios["A program's start"] <= START_TARGET


def test_a_training_step_is_nearly_as_fast(kernels, node, figure):
    node.need("torch", "torchvision")
    with contextlib.ExitStack() as running:

        def start(*flags):
            command = ["srun", "-u", *flags, node.python, "-B", "-c", WORK, "steps"]
            return running.enter_context(node.cluster.popen(*command, stdin=PIPE, stderr=None))

        jobs = {False: start("--gres=shard:2"), True: start("--gres=shard:1", OFF)}

        def answer(opted_out):
            if not (line := jobs[opted_out].stdout.readline()):
                raise failure(opted_out, "the training ended with an error")
            return float(line)

        def measure(opted_out):
            print(file=jobs[opted_out].stdin, flush=True)
            return answer(opted_out)

        answer(True), answer(False)  # both have warmed up
        times = alternately(BURSTS, measure)
    assert compare(figure, "A training step of ResNet-50", "ms", *times) <= STEP_TARGET
