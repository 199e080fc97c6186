"""The agent's readings of simulated cards, with nothing enabled but the plugstack line."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from shardguard.agent import reader
from shardguard.installation import Installation
from shardguard.monitor import causes
from shardguard.slurm import processes
from tests.cluster.test_live_node import daemons_files
from tests.commands.running import MIB
from tests.helpers.clusters import ESCAPE, OTHER_USER, PYTHON, wait_for
from tests.helpers.simgpu.test_cards import HOLDER
from tests.site.monitor.actors import Holder, after_readings, as_sites_run_it, kept
from tests.site.monitor.test_overruns import snapshot

pytestmark = pytest.mark.root
SHARD = "--gres=shard:1"
OVER, VICTIM = "over its budget", "others hold more than their shares"


@pytest.fixture(scope="module")
def shared_cluster(start_module_cluster, installation, gpus, public_module_path):
    """Its agent's syslog is a file, and its reader counts as hung sooner."""
    copy = Installation(shutil.copytree(installation.prefix, public_module_path / "copy"))
    log = public_module_path / "syslog"
    log.touch()
    program = copy.packages / "shardguard/agent/reader.py"
    to_file = f"syslog.syslog = lambda _, line: print(line, file=open('{log}', 'a'))"
    program.write_text(f"{program.read_text()}\n{to_file}\nHANGS_AFTER = 10\n")
    options = as_sites_run_it(PrivateData="jobs")
    cluster = start_module_cluster(gpus=gpus, installation=copy, embedded=False, **options)
    cluster.syslog = log.read_text
    return cluster


def logged(cluster, text):
    return wait_for(lambda: [line for line in cluster.syslog().splitlines() if text in line])


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


class Script:
    """A shard job whose shell runs `script`, which prints process ids, and then waits."""

    def __init__(self, cluster, script, *flags, count=1, user=None):
        self._errors = cluster.work / f"script-{time.monotonic_ns()}.err"
        command = ["srun", "-u", SHARD, *flags, "bash", "-c", f"echo $SLURM_JOB_ID; {script}\nexec sleep 600"]
        with self._errors.open("w") as errors:
            srun = cluster.popen(*command, HOLDER, stdin=subprocess.PIPE, stderr=errors, user=user)
        self.id, *self.pids = (int(srun.stdout.readline()) for _ in range(1 + count))

    @property
    def told(self):
        return self._errors.read_text()


def test_the_cards_are_read_only_while_a_shard_job_runs_and_slurmd_is_left_alone(cluster, gpus):
    def slurmd():
        pid = cluster.pid("n1")
        return pid, daemons_files(cluster), "libnvidia-ml" in Path(f"/proc/{pid}/maps").read_text()

    def is_at_rest():
        wait_for(lambda: not cluster.running("libnvidia-ml", "maps"))
        calls = gpus.nvml_calls
        time.sleep(1.5)
        return gpus.nvml_calls == calls

    Holder(cluster, 100, "--gres=gpu:1")
    assert is_at_rest()
    before = slurmd()
    job = cluster.hold(SHARD)
    idle = after_readings(cluster, job)
    assert (idle.suffice(alone=False), idle.gpus) == (True, {})
    reading = cluster.the_one_named(reader.NAME)
    wait_for(lambda: cluster.running("libnvidia-ml", "maps") == [reading])
    assert (cluster.state_dir / f"n1/jobs/{job}/readings").stat().st_mode & 0o777 == 0o600
    requests = cluster.requests()
    after_readings(cluster, job)
    assert cluster.requests() == requests
    cluster.cancel(job)
    assert is_at_rest() and slurmd() == before and cluster.drained() == []


def test_a_job_that_is_over_is_told_once_and_its_peak_is_kept(cluster, gpus):
    neighbour = Holder(cluster, 3000, SHARD, user=OTHER_USER)
    job = Holder(cluster, 6000, SHARD)
    wait_for(lambda: OVER in job.told)
    with gpus.pretend(int(Path(f"/proc/{job.pid}/stat").read_text().split()[3]), 500):
        after_readings(cluster, job.id)
    last = after_readings(cluster, job.id)
    (seen,) = last.gpus.values()
    assert (seen.peak, seen.process_peak, seen.gpu.procs) == (6500 * MIB, 6000 * MIB, 2)
    assert (seen.gpu.uuid, seen.gpu.job_budget, last.suffice(alone=False)) == (
        gpus.uuids[0],
        4096 * MIB,
        True,
    )
    assert job.told.count(OVER) == 1 and f"process {job.pid} (python3) holds 6000 MiB of GPU 0;" in job.told
    (line,) = logged(cluster, f"event=overrun job={job.id} ")
    assert line.endswith("gpu=0 used=6000M budget=4096M policy=enforced")
    assert "budget" not in neighbour.told and job.state == "RUNNING"


@pytest.mark.parametrize("flags", [[], ["--shardguard=layers=env"]], ids=str)
def test_the_job_and_the_log_have_why_each_process_was_missed(cluster, gpus, public_path, flags):
    source = "#include <unistd.h>\nint main(void) { return pause(); }"
    subprocess.run(
        ["cc", "-static", "-xc", "-", "-o", public_path / "static"], input=source.encode(), check=True
    )
    os.chown(shutil.copy("/bin/sleep", public_path / "setgid"), 0, 12345)
    (public_path / "setgid").chmod(0o2755)
    starts = {
        "counted": (f'{PYTHON} -c "$0" 100 <&0 >/dev/null', "python3", "shardguard counts it"),
        "no_library": (f"env -i {ESCAPE} sleep 600", "sleep", "was started without shardguard's library"),
        "no_plan": ("sleep 600", "sleep", "which does not count it"),
        "static": (f"{public_path}/static", "static", "statically linked"),
        "setuid": (f"{public_path}/setgid 600", "setgid", "it is setuid"),
    }
    script = "".join(f"{start} & echo $!; " for start, _, _ in starts.values())
    job = Script(cluster, script, *flags, count=len(starts))
    pids = dict(zip(starts, job.pids))
    wait_for(lambda: pids["counted"] in gpus.processes())
    wait_for(
        lambda: all(Path(f"/proc/{pids[key]}/comm").read_text().strip() == starts[key][1] for key in starts)
    )
    if not flags:  # a process has its name before the loader has mapped its libraries
        wait_for(lambda: "libshardguard.so" in Path(f"/proc/{pids['no_plan']}/maps").read_text())
    with contextlib.ExitStack() as held:
        for pid, mib in zip(job.pids[1:], (10, 10, 10, 5000)):
            held.enter_context(gpus.pretend(pid, mib))
        wait_for(lambda: job.told.count(" holds ") == len(starts))
    for key, pid in pids.items():
        cause, text = ("no_driver_layer", "the driver layer") if flags else (key, starts[key][2])
        assert re.search(rf"\n  process {pid} \(.*{text}", job.told), job.told
        assert logged(cluster, f"event=process job={job.id} gpu=0 pid={pid} ")[0].endswith(f"cause={cause}")


def test_a_process_under_another_root_is_in_a_container(tmp_path):
    (use,) = snapshot("O").uses()
    for path in [
        "/bin/sleep",
        *re.findall(r"/\S+", subprocess.check_output(["ldd", "/bin/sleep"], text=True)),
    ]:
        (tmp_path / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / path[1:])
    inside, outside = (subprocess.Popen(["chroot", root, "/bin/sleep", "60"]) for root in (tmp_path, "/"))
    expected = {inside.pid: "container", outside.pid: "no_library"}
    with inside, outside:
        try:
            wait_for(lambda: causes.of(dict.fromkeys(expected, use)) == expected)
        finally:
            inside.kill()
            outside.kill()


def test_a_read_of_proc_that_hangs_costs_only_the_cause(mocker):
    (use,) = snapshot("O").uses()
    assert causes.of({os.getpid(): use}) == {os.getpid(): "no_library"}
    mocker.patch.object(processes, "read", side_effect=lambda *_: time.sleep(600))
    assert causes.of({os.getpid(): use}) == {os.getpid(): "unknown"}


def test_a_victim_is_told_once_without_names_and_the_log_has_them(cluster):
    hog = Holder(cluster, 11000, SHARD, "--shardguard=off", "-J", "secret", user=OTHER_USER)
    job = Holder(cluster, 1000, SHARD)
    after_readings(cluster, job.id)
    assert VICTIM not in job.told  # the rest of its budget is still free
    with cluster.gpus.pretend(os.getpid(), 4000):
        wait_for(lambda: VICTIM in job.told)
        after_readings(cluster, job.id, 1)
        cluster.kill_reader()  # the next one finds the marks
        after_readings(cluster, job.id)
    assert (job.told.count(VICTIM), OVER in hog.told, VICTIM in hog.told) == (1, False, False)
    assert logged(cluster, f"event=process job={hog.id} ")[0].endswith("used=11000M cause=opted_out")
    assert "GPU 0 on n1 has only 384 MiB free" in job.told
    assert OTHER_USER not in job.told and "secret" not in job.told and f"job {hog.id} " not in job.told
    holders = f"holders=job:{hog.id}:{OTHER_USER}:11000M,pid:{os.getpid()}:4000M"
    assert logged(cluster, f"event=victim job={job.id} ")[0].endswith(holders)


def test_a_job_that_starts_on_a_full_card_is_told_before_it_has_a_process_there(cluster):
    hog = Holder(cluster, 16000, SHARD, "--shardguard=off")
    assert logged(cluster, f"event=overrun job={hog.id} ")
    output = cluster.work / "victim.out"
    cluster.run("sbatch", SHARD, "-o", output, "--wrap", "exec sleep 600")
    wait_for(lambda: output.exists() and VICTIM in output.read_text())


@pytest.mark.parametrize("left", [1000, 10], ids=["at an allocation", "at its context"])
def test_a_victim_that_dies_between_two_readings_is_told_and_has_not_run_into_its_cap(cluster, left):
    hog = Holder(cluster, 16384 - left, SHARD, "--shardguard=off", user=OTHER_USER)
    assert logged(cluster, f"event=overrun job={hog.id} user={OTHER_USER} ")
    before = cluster.ends()
    with stopped(cluster.the_one_named(reader.NAME)):
        told = cluster.run("srun", SHARD, PYTHON, "-c", HOLDER, "2000").stderr
    assert told.count(VICTIM) == 1 and "ran into its cap" not in told and "would do" not in told, told
    assert not wait_for(lambda: cluster.ends() - before)["ended_at_cap"]  # counted after srun has returned


def test_a_daemon_is_charged_to_its_job_or_else_the_readings_are_not_whole(cluster, gpus):
    daemons = [
        f"(env -i {ESCAPE} sleep 600 & echo $!)",  # it keeps the step's session
        f'(setsid {PYTHON} -c "$0" 700 <&0 >/dev/null & echo $!)',  # it has the ledger
        f"(env -i {ESCAPE} setsid sleep 600 & echo $!)",
    ]
    other, job = cluster.hold(SHARD, user=OTHER_USER), Script(cluster, "; ".join(daemons), count=3)
    try:
        wait_for(lambda: gpus.processes().get(job.pids[1]) == 700 * MIB)
        wait_for(lambda: os.getsid(job.pids[2]) == job.pids[2])
        with gpus.pretend(job.pids[0], 2000):
            now = after_readings(cluster, job.id)
            assert (now.gpus["0"].peak, now.suffice(alone=False)) == (2700 * MIB, True)
            with gpus.pretend(job.pids[2], 300):
                now = after_readings(cluster, job.id)
        assert (now.gpus["0"].peak, now.suffice(alone=False)) == (2700 * MIB, False)
        assert kept(cluster, other).suffice(alone=True)
    finally:
        for pid in job.pids:
            os.kill(pid, signal.SIGKILL)


def test_watch_takes_over_from_the_agent_and_hands_back_and_nobody_is_told_twice(cluster, watch):
    early = Holder(cluster, 5000, SHARD)
    wait_for(lambda: OVER in early.told)
    events = cluster.work / "events"
    service = watch(cluster, "--interval=600", f"--on-event=cat >> {events}")
    wait_for(lambda: not cluster.named(reader.NAME))
    late = Holder(cluster, 5000, SHARD)
    wait_for(lambda: OVER in late.told and events.exists() and events.read_text().count("\n") == 2)
    assert after_readings(cluster, late.id).suffice(alone=False) and not cluster.named(reader.NAME)
    assert f"job={late.id} " in service.log and f"job={late.id} " not in cluster.syslog()
    with stopped(service.process.pid):
        logged(cluster, f"event=overrun job={late.id} ")
        after_readings(cluster, late.id, 1)
    assert [job.told.count(OVER) for job in (early, late)] == [1, 1]


def test_a_hanging_driver_delays_no_launch_and_leaves_a_gap(cluster, gpus):
    job = cluster.hold(SHARD)
    assert after_readings(cluster, job, 1).suffice(alone=False)
    agent, before = cluster.agent()["agent"], cluster.launches()
    earlier = len(cluster.syslog())
    gpus.set_nvml_faults("hang")
    while "the cards are not read" not in cluster.syslog()[earlier:]:
        assert cluster.srun(SHARD).env["SHARDGUARD_LIMIT_MB"] == "3584"
        assert (cluster.launches() - before)["capped"] < 60
        time.sleep(1)
    gpus.set_nvml_faults()
    assert not after_readings(cluster, job, 1).suffice(alone=False)
    assert cluster.agent()["agent"] == agent and (cluster.launches() - before)["warm"]


def test_readings_go_on_while_the_controller_is_frozen_and_the_jobs_are_told_once_afterwards(cluster, gpus):
    hog, victim = Script(cluster, "echo $$"), Holder(cluster, 100, SHARD)
    agent = cluster.agent()["agent"]
    with contextlib.ExitStack() as held:
        with stopped(cluster.pid("slurmctld")):
            held.enter_context(gpus.pretend(hog.pids[0], 15000))
            logged(cluster, f"event=victim job={victim.id} ")
            assert logged(cluster, f"event=process job={hog.id} ") and after_readings(cluster, hog.id, 1)
        wait_for(lambda: OVER in hog.told and VICTIM in victim.told)
        after_readings(cluster, hog.id, 1)
    assert (hog.told.count(OVER), victim.told.count(VICTIM), cluster.agent()["agent"]) == (1, 1, agent)
