"""`--shardguard=` and its twin go as far as they should, and no further."""

import pytest

from shardguard.option import VALID
from tests.cluster.shorthand import ONE, SHOW, SRUN, TWO, caps, ours, said

OFF, ON = {"SHARDGUARD": "off"}, {"SHARDGUARD": "on"}


@pytest.mark.parametrize(
    ("flags", "env", "cap"),
    [
        ("--shardguard=off", {}, "none"),
        ("--shardguard off", {}, "none"),
        ("--shardguard=off --shardguard=on", {}, TWO),
        ("--shardguard=procs=2", {}, ONE),
        ("", OFF, "none"),
        ("--export=NONE", OFF, "none"),
        ("--export=NONE", {"SHARDGUARD": "procs=2"}, ONE),
        ("--export=SHARDGUARD=off", {}, "none"),
        ("--shardguard=on", OFF, TWO),
        ("--shardguard=off", ON, "none"),
        ("", {"SHARDGUARD": ""}, TWO),
    ],
)
def test_srun_takes_the_flag_before_its_twin(cluster, flags, env, cap):
    result = cluster.run("sh", "-c", f"{SRUN} --gres=shard:2 {flags} {SHOW}", env=env)
    assert caps(result.stdout) == [cap]


def test_an_opt_out_is_silent_and_logged(cluster):
    result = cluster.srun("--gres=shard:1", "--shardguard=off")
    assert (ours(result.env), result.stderr) == ({}, "")
    assert cluster.logged()[-1].endswith("shards=1/4 gpus=0 cap=none reason=opted_out")


def test_procs_1_gives_every_task_the_whole_share(cluster):
    result = cluster.run("sh", "-c", f"{SRUN} -n2 --gres=shard:2 --shardguard=procs=1 {SHOW}")
    assert caps(result.stdout) == [TWO, TWO]


@pytest.mark.parametrize("command", [["srun"], ["salloc"], ["sbatch", "--wrap"]])
@pytest.mark.parametrize("value", ["bogus", "", "OFF", "procs=0", "procs=-1", "on,off", "%n%s", "grow=x"])
def test_a_bad_value_stops_the_command_and_lists_the_good_ones(cluster, command, value):
    result = cluster.run(command[0], f"--shardguard={value}", *command[1:], "true")
    assert result.returncode != 0
    assert "off, on, quiet, procs=N (1 to 65535) or layers=A+B" in result.stderr


@pytest.mark.parametrize("command", ["srun", "sbatch", "salloc"])
def test_the_option_is_in_the_help(cluster, command):
    assert "--shardguard=off|on|quiet|procs=N|layers=A+B" in cluster.run(command, "--help").stdout


def test_a_bad_twin_gets_a_warning_and_still_a_cap(cluster):
    result = cluster.srun("--gres=shard:1", env={"SHARDGUARD": "no"})
    assert result.env["SHARDGUARD_FRACTION"] == ONE
    assert said(result.stderr)[0] == f"shardguard: ignoring SHARDGUARD='no': expected {VALID}"


def test_a_bad_value_that_gets_past_the_client_still_gets_a_cap(cluster):
    carrier = "--export=ALL,_SLURM_SPANK_OPTION_shardguard_shardguard=bogus"
    result = cluster.srun(carrier, "--gres=shard:1")
    assert result.env["SHARDGUARD_FRACTION"] == ONE
    assert "ignoring --shardguard='bogus'" in result.stderr


STEPS = "; ".join(
    [
        f"{SRUN} {SHOW}",
        f"{SRUN} --export=NONE {SHOW}",
        f"{SRUN} --shardguard=on {SHOW}",
        f"SHARDGUARD=on {SRUN} {SHOW}",
        f"SHARDGUARD=on {SRUN} --shardguard=off {SHOW}",
    ]
)


@pytest.mark.parametrize(
    ("header", "flags", "env"),
    [
        ("", ["--shardguard=off"], {}),
        ("#SBATCH --shardguard=off", [], {}),
        ("#SBATCH --shardguard=on", ["--shardguard=off"], {}),
        ("#SBATCH --shardguard=off", ["--export=NIL"], ON),
        ("", ["--shardguard=off", "--export=NIL"], {}),
        ("", [], OFF),
        ("", ["--export=NIL"], OFF),
    ],
)
def test_what_sbatch_was_given_reaches_its_steps(cluster, header, flags, env):
    script = f"{header}\nexport PATH={cluster.environment()['PATH']}\n{SHOW}; {STEPS}"
    output = cluster.sbatch(script, "--gres=shard:1", *flags, env=env)
    assert caps(output) == ["none", "none", "none", ONE, ONE, "none"]


# As snakemake-executor-plugin-slurm-jobstep 0.6.1 does before its srun.
STRIP = "for name in ${!SLURM_@}; do case $name in SLURM_JOB_ID|SLURM_CONF) ;; *) unset $name;; esac; done"


@pytest.mark.parametrize(("value", "cap"), [("off", "none"), ("procs=2", ONE)])
def test_the_flag_reaches_the_steps_of_a_script_that_drops_slurms_variables(cluster, value, cap):
    script = f"export PATH={cluster.environment()['PATH']}; {STRIP}; {STEPS}"
    flags, expected = ["--gres=shard:2", f"--shardguard={value}"], [cap, cap, TWO, TWO, "none"]
    assert caps(cluster.sbatch(script, *flags)) == expected
    assert caps(cluster.sbatch(script, *flags, "--export=NIL")) == expected
    assert caps(cluster.run("salloc", *flags, "bash", "-c", script).stdout) == expected


def test_what_salloc_was_given_reaches_its_steps(cluster):
    result = cluster.run("salloc", "--gres=shard:1", "--shardguard=off", "sh", "-c", STEPS)
    assert caps(result.stdout) == ["none", "none", ONE, ONE, "none"]


@pytest.mark.parametrize("outer", ["srun --shardguard=off", "SHARDGUARD=off srun"])
def test_what_srun_was_given_stays_with_its_step(cluster, outer):
    (cluster.work / "steps.sh").write_text(f"unset SHARDGUARD; {SHOW}; {SRUN} --overlap {SHOW}")
    assert caps(cluster.run("sh", "-c", f"{outer} --gres=shard:1 sh steps.sh").stdout) == ["none", ONE]


@pytest.mark.parametrize("outer", ["sbatch", "salloc"])
@pytest.mark.parametrize(
    "submit",
    [
        "sbatch -o {out} --gres=shard:2 inner.sh",
        "salloc --gres=shard:2 {srun} sh inner.sh >{out}",
        "unset SLURM_JOB_ID SLURM_JOBID; {srun} --gres=shard:2 sh inner.sh >{out}",
    ],
)
def test_the_option_does_not_reach_another_job(cluster, outer, submit):
    out = cluster.work / f"nested-{outer}-{submit[:6]}".strip()
    (cluster.work / "inner.sh").write_text(f"#!/bin/sh\n{SHOW}\n{SRUN} --overlap {SHOW}\n")
    (cluster.work / "outer.sh").write_text("#!/bin/sh\n" + submit.format(out=out, srun=SRUN))
    (cluster.work / "outer.sh").chmod(0o755)
    cluster.run(outer, "--gres=shard:1", "--shardguard=off", "./outer.sh")
    cluster.wait_until_empty()
    assert caps(out.read_text()) == [TWO, TWO]


def test_the_option_does_not_follow_srun_into_another_job(cluster):
    attach = f"{SRUN} --overlap --jobid={cluster.hold('--gres=shard:2')}"
    script = f"{attach} --gres=shard:2 {SHOW}; {attach} --gres=shard:2 --shardguard=off {SHOW}"
    assert caps(cluster.sbatch(script, "--gres=shard:1", "--shardguard=off")) == [TWO, "none"]


def test_a_twin_given_in_export_beats_an_inherited_flag(cluster):
    script = f"{SRUN} --export=ALL,SHARDGUARD=off {SHOW}; {SRUN} printenv SLURM_SHARDGUARD_INHERITED"
    output = cluster.sbatch(script, "--gres=shard:1", "--shardguard=procs=2")
    assert caps(output) == ["none"]
    assert not any(line.isdigit() for line in output.splitlines())
