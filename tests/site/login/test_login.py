"""Logins through a real sshd that pam_slurm_adopt puts into real jobs, on simulated GPUs."""

import os
import shlex
import signal
import subprocess

import pytest

from tests.cluster.shorthand import ours
from tests.commands.running import hold
from tests.helpers import cgroups
from tests.helpers.clusters import ESCAPE, PYTHON, parse_env, wait_for
from tests.helpers.simgpu.test_cards import HOLDER, OUT_OF_MEMORY

pytestmark = cgroups.MARKS


def take(mib):
    return shlex.join([PYTHON, "-c", HOLDER, str(mib)])


def bare(cluster):
    """The start of a command line that undoes what the login's own shell was given."""
    return f"env -i {ESCAPE} SLURM_CONF={cluster.etc}/slurm.conf LD_LIBRARY_PATH=$LD_LIBRARY_PATH PATH=$PATH"


def terminal(sshd, *arguments):
    return sshd.cluster.popen(
        *sshd.client("ssh", "-tt", "n1", *arguments), user="root", stdin=subprocess.PIPE
    )


def test_a_login_has_its_jobs_gpu_and_shares_its_budget_with_the_jobs_steps(sshd, cluster, gpus):
    job = hold(cluster, "--gres=shard:1")
    step = ["srun", "--overlap", f"--jobid={job}", "--gres=shard:1", "-u", PYTHON, "-c", HOLDER, "3000"]
    assert sshd.run("ssh", "n1", take(5000)).stdout == f"{OUT_OF_MEMORY}\n"
    assert sshd.run("ssh", "n1", take(2000)).stdout == "0\n"
    assert cluster.popen(*step, stdin=subprocess.PIPE).stdout.readline() == "0\n"
    assert sshd.run("ssh", "n1", take(2000)).stdout == f"{OUT_OF_MEMORY}\n"
    assert sshd.run("ssh", "n1", "echo $CUDA_VISIBLE_DEVICES").stdout == f"{gpus.uuids[0]}\n"


def test_a_person_is_told_the_cap_once(sshd, cluster):
    hold(cluster, "--gres=shard:2")
    shown, _ = terminal(sshd).communicate("bash -lic 'echo cap=$SHARDGUARD_LIMIT_MB'; exit\n", timeout=60)
    assert (shown.count("2 of 4 shards"), "cap=7680" in shown) == (1, True), shown


@pytest.mark.parametrize("shell", ["dash", "bash", "zsh"])
def test_each_shell_gets_the_cap_in_silence_and_keeps_its_input_and_its_own_names(sshd, cluster, shell):
    hold(cluster, "--gres=shard:1")
    show = 'echo "$line $SHARDGUARD_LIMIT_MB $#"; set | grep -c ^_shardguard || :'
    script = f". {sshd.script}; read -r line; {show}"
    program = sshd.zsh if shell == "zsh" else shell
    result = sshd.run(
        "ssh", "n1", f"echo input | {bare(cluster)} {program} -euc {shlex.quote(script)} sh one"
    )
    assert (result.stdout, result.stderr) == ("input 3584 1\n0\n", "")


@pytest.mark.parametrize("protocol", ["-O", "-s"], ids=["scp", "sftp"])
def test_copying_files_is_undisturbed(sshd, cluster, protocol):
    hold(cluster, "--gres=shard:1")
    sent, there, back = (cluster.work / f"{name}{protocol}" for name in ("sent", "there", "back"))
    sent.write_bytes(os.urandom(1 << 20))
    results = [sshd.run("scp", protocol, *pair) for pair in ((sent, f"n1:{there}"), (f"n1:{there}", back))]
    assert back.read_bytes() == sent.read_bytes() and [r.stdout + r.stderr for r in results] == ["", ""]


@pytest.mark.parametrize("case", ["no job", "no shards", "no plugin"])
def test_any_other_login_is_untouched_and_hears_nothing(sshd, cluster, case):
    if case != "no job":
        hold(cluster, "--gres=gpu:1" if case == "no shards" else "--gres=shard:1")
    if case == "no plugin":
        cluster.configure(None)
    env = parse_env(sshd.run("ssh", "n1", "env -0").stdout)
    assert (ours(env), "CUDA_VISIBLE_DEVICES" in env) == ({}, False)
    shown, _ = terminal(sshd).communicate("echo $((6 * 7)); exit\n", timeout=60)
    assert "42" in shown and "shardguard:" not in shown


def test_outside_an_adopted_login_the_script_starts_no_process(sshd, cluster):
    script = f"ulimit -u 0; . {sshd.script}; echo $?"
    for inside in ((), ("srun", "--quiet", "--gres=shard:1", "--shardguard=off")):
        result = cluster.run(*inside, "bash", "-c", script)
        assert (result.stdout, result.stderr) == ("0\n", "")


def test_a_broken_line_or_a_read_only_variable_fails_no_login(sshd, cluster):
    hold(cluster, "--gres=shard:1")
    script = f"readonly PYTHONPATH=/x; . {sshd.script}; echo alive"
    assert sshd.run("ssh", "n1", f"{bare(cluster)} dash -ec '{script}'").stdout == "alive\n"
    cluster.configure("mode=reprot")
    result = sshd.run("ssh", "n1", "echo alive")
    assert (result.stdout, result.stderr) == ("alive\n", "")
    shown, _ = terminal(sshd).communicate("exit\n", timeout=60)
    assert "this login has no GPU memory cap: bad setting mode='reprot'" in shown


def test_a_login_is_capped_without_the_controller_and_is_not_held_up_by_a_file_that_hangs(sshd, cluster):
    job = hold(cluster, "--gres=shard:1")
    os.kill(cluster.pid("slurmctld"), signal.SIGSTOP)
    try:
        show = "printenv SHARDGUARD_LIMIT_MB"
        script = f"{show}; {bare(cluster)} {cluster.installation.command} exec {job} -- {show}"
        assert sshd.run("ssh", "n1", script).stdout == "3584\n" * 2
    finally:
        os.kill(cluster.pid("slurmctld"), signal.SIGCONT)
    os.mkfifo(hanging := cluster.work / "hanging.conf")
    result = sshd.run(
        "ssh", "n1", f"{bare(cluster)} SLURM_CONF={hanging} sh -ec '. {sshd.script}; echo alive'"
    )
    assert (result.stdout, result.stderr) == ("alive\n", "")


def test_a_login_to_a_job_that_has_no_step_is_capped_and_told_that_it_has_no_ledger(sshd, cluster):
    assert cluster.run("salloc", "--no-shell", "--gres=shard:1").returncode == 0
    wait_for(lambda: cluster.running(".extern]"))
    shown, _ = terminal(sshd).communicate(f"{take(5000)} </dev/null | sed s/^/got/; exit\n", timeout=60)
    assert f"got{OUT_OF_MEMORY}" in shown and "each process is held to the budget alone" in shown, shown


def test_exec_caps_one_command_of_a_login_without_the_script(sshd, cluster):
    hold(cluster, "--gres=shard:1")
    result = sshd.run("ssh", "n1", f"{bare(cluster)} {cluster.installation.command} exec -- {take(5000)}")
    assert result.stdout == f"{OUT_OF_MEMORY}\n"


def test_a_login_that_escapes_is_named_in_the_batch_jobs_output_and_on_its_own_terminal(sshd, cluster, watch):
    output = cluster.work / "adopted.out"
    job = hold(cluster, "--gres=shard:1", "-o", output)
    service = watch(cluster, "--cancel-after=1")
    login = terminal(sshd, f"echo $$; exec {bare(cluster)} {take(5000)}")
    named = f"process {int(login.stdout.readline())} (python3) holds 5000 MiB of GPU 0, in an ssh login"
    service.logged(f"event=cancelled job={job} ")
    assert service.logged(f"event=process job={job} ").endswith("used=5000M cause=login")
    wait_for(lambda: login.poll() is not None)
    for told in (login.stdout.read(), output.read_text()):
        warning = told.partition("cancelling")[0]
        assert f"{named}; only `shardguard exec` or the site's profile caps a login" in warning, told
        assert "it will be cancelled if that lasts for 1 s" in warning and named in warning, told
