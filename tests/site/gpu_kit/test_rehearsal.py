"""The kit on a simulated GPU, in a chroot of another Debian release that has a compiler and no network."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.hardware.table import TABLE
from tests.helpers import chroots
from tests.helpers.clusters import CHECKOUT
from tests.helpers.quick import QUICK, slow
from tests.helpers.simgpu import SimulatedGpus

# Slurm's getaddrinfo finds no localhost where 127.0.0.1 is the only address.
OFFLINE = 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && exec "$@"'
LISTENING, LOOPBACK = "0A", ("0100007F", "00000000000000000000000001000000")
# It runs the kit, and writes down what changed outside it, which sockets there were, and what still runs.
WATCHED = """
cd {folder}
export PATH=$PWD/gpus:$PATH LD_LIBRARY_PATH=$PWD/gpus
touch running
while [ -e running ]; do cat /proc/net/tcp*; sleep 0.2; done >sockets &
status=0
{command} || status=$?
rm running; wait
for process in /proc/[0-9]*; do
    [ $process != /proc/$$ ] && [ $process/ns/net -ef /proc/$$/ns/net ] && echo $process
done >processes || true
find / /run -xdev -path /srv -prune -o -cnewer started -print >changed
exit $status
"""
FAULTY_PYTHON = """#!/bin/sh
case $2 in
cupy) exit 1 ;;
jax) sleep 1000 ;;
torch) [ -z "$SHARDGUARD_PLAN" ] && echo done: all ;;
esac
"""
SOME = "check_job or share_one_budget or overlap or whole_share or cuDNN or OpenCL or program_starts"


class Machine:
    def __init__(self, root, folder):
        self._root, self.folder = root, folder
        self.gpus = SimulatedGpus(folder / "gpus", [32768], context_mib=518, channel_mib=9)

    def run(self, command):
        """Whatever the result, the kit must have kept to its folder and to loopback, and left no process."""
        script = "touch {folder}/started" + WATCHED
        script = script.format(folder=f"/{self.folder.relative_to(self._root)}", command=command)
        offline = ["unshare", "--net", "sh", "-c", OFFLINE, "sh"]
        run = chroots.run(self._root, script, offline, capture_output=True, text=True, timeout=900)
        print(
            run.stdout, run.stderr, *(path.read_text() for path in self.folder.glob("*/report/details.txt"))
        )
        assert (self.folder / "changed").read_text() == (self.folder / "processes").read_text() == ""
        sockets = [line.split() for line in (self.folder / "sockets").read_text().splitlines()]
        run.addresses = {words[1].partition(":")[0] for words in sockets if words[3] == LISTENING}
        assert run.addresses <= set(LOOPBACK)
        assert not list(self.folder.glob("gpu-kit/sg-*")) and self.gpus.used() == 0
        return run


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    root, dist = chroots.make("trixie", "trixie-compiler"), tmp_path_factory.mktemp("dist")
    compiler = "command -v cc || apt-get install -y -qq --no-install-recommends gcc libc6-dev"
    chroots.run(root, compiler, check=True, stdout=subprocess.DEVNULL)
    assert not [name for name in ("python3", "make", "srun", "munge") if (root / "usr/bin" / name).exists()]
    subprocess.run(["make", "-s", "gpu-kit", f"DIST={dist}"], cwd=CHECKOUT, check=True)
    (archive,) = dist.iterdir()
    assert archive.stat().st_size < 60_000_000
    folder = Path(tempfile.mkdtemp(dir=root / "srv"))
    folder.chmod(0o755)
    subprocess.run(["tar", "xf", archive, "-C", folder], check=True)
    yield Machine(root, folder)
    shutil.rmtree(folder)


def outcomes(run, name):
    return set(
        re.findall(rf"^ *\d+ s  (passed|not run|not reached|FAILED|unclear) +{name}", run.stdout, re.M)
    )


def test_one_command_runs_the_table_and_says_what_a_simulated_gpu_cannot_show(machine):
    """The time limit is lifted, since this machine may be busy and has few cores."""
    run = machine.run("gpu-kit/run --seconds 850" + f" -k '{SOME}'" * QUICK)
    assert run.returncode == 0 and run.addresses
    for name in ("check_job", "processes_share_one_budget", "an_everyday.*overlap", "with_every_other_shard"):
        assert outcomes(run, name) == {"passed"}, name
    for name in ("work_that_fits", "memory_that_is_taken", "a_program_starts"):
        assert outcomes(run, name) == {"not run"}, name
    results = (machine.folder / "gpu-kit/report/results.txt").read_text()
    assert results in run.stdout
    title, table, notes = results.split("\n\n")[-3:]
    assert "a SIMULATED" in title and "in 8 shards" in title
    assert "not run: it needs real kernels, and this GPU is simulated" in notes
    assert QUICK or all(f"| {group.title} |" in table for group in TABLE)


def test_a_control_tells_the_products_fault_from_the_checks_and_a_hung_check_is_cut_short(machine):
    (machine.folder / "faulty").mkdir()
    (machine.folder / "faulty/python3").write_text(FAULTY_PYTHON)
    (machine.folder / "faulty/python3").chmod(0o755)
    command = "PATH=$PWD/faulty:$PATH gpu-kit/run -k 'One and program and {}'"
    run = machine.run(command.format("2400 and (CuPy or 2.14)"))
    assert run.returncode
    assert re.search(r"\*\*FAILED.*PyTorch 2.14.*status 1; its control, which opts out, runs", run.stdout)
    assert re.search(r"\*\*unclear.*CuPy.*its control, which opts out, fails too", run.stdout)

    run = machine.run(command.format("JAX") + " --seconds 8")
    assert run.returncode and "Stopped: the time is over" in run.stdout
    assert "| Everyday jobs |  |  |  |  | 1 |" in run.stdout


def test_a_card_in_use_is_refused(machine):
    with machine.gpus.pretend(os.getpid(), 0):
        machine.gpus.reset_peaks()
        run = machine.run("gpu-kit/run")
    assert run.returncode and "drain the node first" in run.stdout and machine.gpus.peak() == 0


@slow
def test_a_run_that_is_ended_while_jobs_run_keeps_its_results(machine):
    run = machine.run("""
        gpu-kit/run -k 'check_job or everyday' >out & kit=$!
        until grep -q 'passed .*an_everyday' out || ! kill -0 $kit; do sleep 0.1; done
        kill $kit; wait $kit || status=$?; cat out""")
    assert run.returncode and "Stopped: interrupted" in run.stdout
    assert outcomes(run, "check_job") == {"passed"} and "it was cut short" in run.stdout


@slow
def test_an_ordinary_user_can_run_it(machine):
    as_user = "setpriv --reuid=nobody --regid=nogroup --clear-groups"
    run = machine.run(f"chown -R nobody gpu-kit; {as_user} gpu-kit/run -k overlap; chown -R root gpu-kit")
    assert outcomes(run, "an_everyday.*overlap") == {"passed"}


def test_a_folder_too_deep_for_slurms_sockets_is_refused(machine):
    deep = "x" * 40
    run = machine.run(f"mv gpu-kit {deep}; {deep}/run || status=$?; mv {deep} gpu-kit")
    assert run.returncode and "such as /var/tmp" in run.stderr
