"""`--shard-mem=SIZE`, judged by the caps that jobs really get. The clients have no sizes but gpu_memory=."""

import json
import os
import re
import shutil
import signal

import pytest

from shardguard.sandbox.config import Layout
from tests.cluster.shorthand import SRUN, caps, said, slurm_release
from tests.commands.running import copy_of

SIZES = "gpu_memory=a100:80G,t4:16G,l4:24G"
A100 = Layout.of([("a100", 8)] * 2)
LAYOUTS = [
    Layout(f"{A100.gres},nvme:4", (*A100.lines, "Name=nvme Count=4 Flags=CountOnly")),
    Layout.of([("t4", 4)] * 2),
    Layout.of([("l4", 24)]),
    Layout("", ()),
]
PARTITIONS = {"big": "n1", "small": "n2", "mixed": "n[1-2]", "cpu": "n4"}
SHOW = "/bin/sh -c 'echo cap=${SHARDGUARD_LIMIT_MB:-none}'"
CHOICE = re.compile(r"shardguard: --shard-mem chose .*\n")
ONE, TWO = "9728", "19968"  # of an a100's shards


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    conf = {"GresTypes": "gpu,shard,nvme", "ScronParameters": "enable"}
    cluster = start_module_cluster(SIZES, layouts=LAYOUTS, slurm_conf=conf)
    changes = [["create", f"PartitionName={name}", f"Nodes={nodes}"] for name, nodes in PARTITIONS.items()]
    changes += [["update", "PartitionName=big", "Default=YES"]]
    changes += [["update", "NodeName=n2", "AvailableFeatures=old,cool", "ActiveFeatures=old,cool"]]
    for change in changes:
        assert cluster.run("scontrol", *change, user="root").returncode == 0
    return cluster


def asked(cluster, *arguments, **options):
    """The --gres of each part of a job that sbatch submits."""
    result = cluster.run("sbatch", "--parsable", "--hold", *arguments, "--wrap=true", **options)
    assert (result.returncode, CHOICE.sub("", result.stderr)) == (0, "")
    shown = cluster.run(
        "squeue", "-h", "--sort=i", "-j", result.stdout.strip(), "-O", "tres-per-node:100"
    ).stdout
    cluster.run("scancel", result.stdout.strip())
    return re.sub("gres[:/]", "", shown).split()


def shell(cluster, line, **options):
    result = cluster.run("sh", "-c", line, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_srun_salloc_sbatch_and_an_sbatch_line_each_get_the_size(cluster):
    assert caps(shell(cluster, f"{SRUN} --shard-mem=10G {SHOW}")) == [TWO]
    assert caps(shell(cluster, f"salloc --shard-mem 10G {SRUN} {SHOW}")) == [TWO]
    # NONE loads the login environment. The sandbox's user has none, and a newer Slurm holds such a job.
    nothing = "--export=NONE" if cluster.release < (25, 5) else "--export=NIL"
    assert caps(cluster.sbatch(f"{SHOW}; {SRUN} {SHOW}", "--shard-mem=10G", nothing)) == [TWO] * 2
    assert caps(cluster.sbatch(f"#SBATCH --shard-mem=10G\n{SHOW}; {SRUN} {SHOW}")) == [TWO] * 2
    assert "shard-mem" not in cluster.log("n1")


def test_the_command_line_beats_an_sbatch_line(cluster):
    assert caps(cluster.sbatch(f"#SBATCH --shard-mem=70G\n{SHOW}", "--shard-mem=1G")) == [ONE]


def test_the_jobs_input_is_left_for_the_job(cluster):
    assert shell(cluster, f"echo input | {SRUN} --shard-mem=1G cat") == "input\n"


@pytest.mark.parametrize(
    ("flags", "gres"),
    [
        ("--shard-mem=9728", "shard:a100:1"),
        ("--shard-mem=9729M", "shard:a100:2"),
        ("--shard-mem=80G", "shard:a100:8"),
        ("--shard-mem=5G --shardguard=procs=4", "shard:a100:3"),
        ("--shard-mem=5G --ntasks=4", "shard:a100:1"),
        ("--gres=nvme:2 --shard-mem=10G", "nvme:2,shard:a100:2"),
        ("--shard-mem=10G --gres=nvme:2", "nvme:2,shard:a100:2"),
        ("--shard-mem=5G -p small", "shard:t4:2"),
        ("--shard-mem=5G -p mixed", "shard:2"),
        ("--shard-mem=17G -p mixed", "shard:a100:2"),
        ("--shard-mem=5G -p mixed -w n1", "shard:a100:1"),
        ("--shard-mem=5G -p mixed -w n1 -N2", "shard:2"),
        ("--shard-mem=5G -p mixed -x n2", "shard:a100:1"),
        ("--shard-mem=5G -p gpu -C old&cool", "shard:t4:2"),
        ("--shard-mem=5G -p gpu", "shard:l4:6"),  # without a type, that would be 60 GiB of an a100
        ("--shard-mem=30G -p gpu", "shard:a100:4"),  # an l4 has 4 shards too, and they are too small
    ],
)
def test_it_becomes_this_gres(cluster, flags, gres):
    assert asked(cluster, *flags.split()) == [gres]


def test_it_follows_the_variables_that_stand_for_flags(cluster):
    env = {"SBATCH_PARTITION": "small", "SHARDGUARD": "procs=3"}
    assert asked(cluster, "--shard-mem=3G", env=env) == ["shard:t4:3"]
    assert asked(cluster, "--shard-mem=3G", env={"SBATCH_GRES": "nvme:1"}) == ["nvme:1,shard:a100:1"]


def test_each_of_the_processes_that_it_was_told_of_gets_the_size(cluster):
    assert cluster.srun("--shard-mem=5G", "--shardguard=procs=4").env["SHARDGUARD_LIMIT_MB"] == "7168"


@pytest.mark.parametrize(
    ("size", "count", "nodes"), [(1, 1, "n1 n2 n3"), (5, 1, "n3"), (2, 3, "n1 n2 n3"), (30, 1, "n1")]
)
def test_among_several_kinds_the_job_has_enough_on_each_node_that_can_take_it(cluster, size, count, nodes):
    (gres,) = asked(cluster, f"--shard-mem={size}G", "-p", "gpu", f"--nodes={count}")
    got = {}
    for node in ("n1", "n2", "n3"):
        result = cluster.run("srun", "-I2", "-p", "gpu", "-w", node, f"--gres={gres}", "printenv")
        if result.returncode == 0:
            got[node] = int(re.search(r"^SHARDGUARD_LIMIT_MB=(\d+)", result.stdout, re.M)[1])
    assert min(got.values()) >= size << 10, (gres, got)
    assert " ".join(got) == nodes, gres


def test_a_job_on_two_kinds_at_once_has_enough_on_both(cluster):
    assert sorted(caps(shell(cluster, f"{SRUN} -p mixed -N2 --shard-mem=5G {SHOW}"))) == [TWO, "7680"]


@pytest.mark.parametrize("client", ["srun", "sbatch", "salloc"])
def test_a_refusal_submits_nothing(cluster, client):
    before = cluster.run("squeue", "-h", "--states=all", "-o", "%A").stdout
    result = cluster.run(client, "--shard-mem=81G", "--wrap=true" if client == "sbatch" else "true")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == (
        "shardguard: --shard-mem is refused: no GPU is large enough for 81 GiB; "
        "the largest that this job can get has 80 GiB\n"
    )
    assert {*cluster.run("squeue", "-h", "--states=all", "-o", "%A").stdout.split()} <= {*before.split()}


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--shard-mem=17G -p small", "the largest that this job can get has 16 GiB"),
        ("--shard-mem=1G --gres=nvme:1,shard:1", "cannot go with '--gres=shard:1'"),
        ("--gres=shard:a100:2 --shard-mem=1G", "cannot go with '--gres=shard:a100:2'"),
        ("--shard-mem=1G --gres=gpu", "cannot go with '--gres=gpu'"),
        ("--shard-mem=1G --gres=none", "cannot go with '--gres=none'"),
        ("--shard-mem=1G -G1", "cannot go with '--gpus=1'"),
        ("--shard-mem=1G -p cpu", "none of the nodes that this job can get has shards"),
        ("--shard-mem=1G -p bgi", "Slurm lists no partition 'bgi'; it has big, cpu,"),
        ("--shard-mem=1G -M elsewhere", "not those of 'elsewhere'"),
        ("--shard-mem=0", "expected a size above 0"),
        ("--shard-mem=", "expected a size such as"),
        ("--shard-mem=--", "expected a size such as"),
        ("--shard-mem=-1G", "expected a size such as"),
        ("--shard-mem=$(id)\x1b[2J", "not '$(id)\\x1b[2J'"),
    ],
)
def test_a_bad_request_is_refused_in_one_line(cluster, flags, says):
    result = cluster.run("sbatch", *flags.split(), "--wrap=true")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1), result.stderr
    assert says in result.stderr


def test_a_gpu_of_unknown_size_is_avoided_or_else_named(cluster):
    try:
        cluster.configure("gpu_memory=a100:80G")
        assert asked(cluster, "--shard-mem=1G", "-p", "mixed") == ["shard:a100:1"]
        assert "or set gpu_memory=" in cluster.run("srun", "--shard-mem=1G", "-psmall", "true").stderr
    finally:
        cluster.configure(SIZES)


def test_each_part_of_a_heterogeneous_job_has_its_own_size_or_none(cluster):
    parts = ["--shard-mem=10G", ":", "-p", "cpu", ":", "-p", "small", "--shard-mem=9G"]
    assert asked(cluster, *parts) == ["shard:a100:2", "N/A", "shard:t4:3"]
    steps = f"for n in 0 1 2; do {SRUN} --het-group=$n {SHOW}; done"
    result = cluster.run("salloc", *parts, "sh", "-c", steps)
    assert caps(result.stdout) == [TWO, "none", "11776"], result.stderr
    line = f"{SRUN} --shard-mem=10G {SHOW} : -p cpu {SHOW} : -p small --shard-mem=9G {SHOW}"
    assert sorted(caps(shell(cluster, line))) == ["11776", TWO, "none"]


def test_a_step_of_a_heterogeneous_script_is_sized_for_its_own_part(cluster):
    script = "#SBATCH --shard-mem=10G\n#SBATCH hetjob\n#SBATCH -p small --shard-mem=9G\n"
    script += f"{SRUN} --shard-mem=5G {SHOW}; {SRUN} --het-group=1 --shard-mem=5G {SHOW}\n"
    script += f"{SRUN} --shard-mem=5G {SHOW} : --shard-mem=3G {SHOW} | sort"
    assert caps(cluster.sbatch(script)) == [ONE, "7680", "3584", ONE]


def test_an_inner_srun_has_the_jobs_shards_or_asks_for_a_part_of_them(cluster):
    steps = [f"{SRUN} {flag} {SHOW}" for flag in ("", "--shard-mem=5G", "--gres=shard:1", "--shard-mem=21G")]
    output = cluster.sbatch("\n".join([*steps, "env | grep -ci 'shard.mem=\\|_GRES='"]), "--shard-mem=10G")
    assert caps(output) == [TWO, ONE, ONE] and output.endswith("\n0\n")
    assert "a step can have only its job's shards, which give 19.5 GiB per process" in output


def test_a_step_is_sized_for_the_gpu_that_its_job_got(cluster):
    job = cluster.hold("-p", "gpu", "-w", "n3", "--gres=shard:12")
    assert cluster.srun(f"--jobid={job}", "--shard-mem=3G").env["SHARDGUARD_LIMIT_MB"] == "3584"
    cluster.cancel(job)
    result = cluster.run("salloc", "-p", "cpu", "srun", "--shard-mem=3G", "true")
    assert result.returncode == 1 and "has none" in said(result.stderr)[0]


@pytest.mark.parametrize("outer", ["salloc", SRUN])
def test_a_job_that_the_job_submits_does_not_inherit_it(cluster, outer):
    job = shell(cluster, f"{outer} --shard-mem=10G sbatch --parsable --hold -p cpu --wrap=true").strip()
    assert cluster.run("squeue", "-h", "-j", job, "-O", "tres-per-node").stdout.split() == ["N/A"]
    cluster.cancel(job)


def test_it_works_for_a_caller_that_ignores_its_children(cluster):
    ignore = {"preexec_fn": lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN)}
    assert asked(cluster, "--shard-mem=10G", **ignore) == ["shard:a100:2"]


def test_it_works_for_a_caller_that_has_closed_its_input(cluster):
    assert asked(cluster, "--shard-mem=10G", preexec_fn=lambda: os.close(0)) == ["shard:a100:2"]


def test_only_a_client_with_the_option_starts_python(cluster):
    """The dynamic linker names each program and library that a client and its children load."""
    for client in (
        ["sbatch", "--test-only", "--wrap=true"],
        ["salloc", "--no-shell"],
        ["srun", "--test-only"],
    ):
        for flag, starts in (("--gres=shard:1", False), ("--shard-mem=1G", True)):
            result = cluster.run(*client, flag, "--shardguard=procs=2", env={"LD_DEBUG": "files"})
            assert (result.returncode, "python" in result.stderr) == (0, starts)
    cluster.run("scancel", "--partition=big")
    cluster.wait_until_empty()


def test_where_its_python_is_broken_the_job_is_refused_and_others_run(cluster, public_path):
    broken = copy_of(cluster.installation, public_path)
    (broken.packages / "shardguard/sizing/shard_mem.py").write_text("def main(): open(0).read(); 1 / 0")
    conf = (cluster.etc / "slurm.conf").read_text()
    (public_path / "slurm.conf").write_text(f"{conf}PlugStackConfig={public_path}/plugstack.conf\n")
    (public_path / "plugstack.conf").write_text(broken.plugstack_line(SIZES) + "\n")
    env = {"SLURM_CONF": f"{public_path}/slurm.conf"}
    result = cluster.run("srun", "--shard-mem=1G", "echo", "ran", env=env)
    assert (result.returncode, result.stdout, "ZeroDivisionError" in result.stderr) == (1, "", True)
    assert cluster.run("srun", "--gres=shard:1", "echo", "ran", env=env).stdout == "ran\n"


@pytest.mark.parametrize(
    ("arguments", "flags", "cap"),
    [
        ("10G --partition=big", "--gres=shard:a100:2", TWO),
        ("5G --procs=4 --partition=big", "--gres=shard:a100:3 --shardguard=procs=4", "7168"),
        ("5G --procs=1 --partition=big,small", "--gres=shard:2 --shardguard=procs=1", TWO),
        ("30G", "--gres=shard:a100:4", "40448"),
    ],
)
def test_fit_prints_the_same_request_as_flags(cluster, arguments, flags, cap):
    fit = f"{cluster.installation.command} fit {arguments} --flags"
    assert shell(cluster, fit) == f"{flags}\n"
    assert caps(shell(cluster, f"{SRUN} $({fit}) {SHOW}")) == [cap]


def test_fit_prints_no_flags_where_nothing_fits(cluster):
    fit = [cluster.installation.command, "fit", "17G", "--partition=small"]
    result = cluster.run(*fit, "--flags")
    assert (result.returncode, result.stdout, "no GPU is large enough" in result.stderr) == (1, "", True)
    assert [gpu["type"] for gpu in json.loads(cluster.run(*fit, "--json").stdout)["gpus"]] == ["t4"]
    assert cluster.run(*fit, "--flags", "--json").returncode == 2


def test_fit_takes_the_default_partition_as_sbatch_does(cluster):
    assert shell(cluster, "shardguard fit 5G --flags") == "--gres=shard:a100:1\n"
    assert asked(cluster, "--shard-mem=5G") == ["shard:a100:1"]


def test_the_user_is_told_of_a_type_that_was_left_out_and_how_to_ask_for_it(cluster):
    def told(*flags):
        return said(cluster.run("sbatch", "--test-only", *flags, "--wrap=true").stderr)

    assert told("-pgpu", "--shard-mem=5G") == [
        "shardguard: --shard-mem chose --gres=shard:l4:6; for another type of GPU, use "
        "--gres=shard:t4:2 or --gres=shard:a100:1 instead"
    ]
    assert (
        told("-pgpu", "--shard-mem=5G", "--shardguard=quiet") == told("-pgpu", "--shard-mem=5G", "-Q") == []
    )
    assert told("-pmixed", "--shard-mem=5G") == told("-pmixed", "--shard-mem=17G") == []


@pytest.mark.parametrize(
    ("lines", "flags", "cap"),
    [
        ("--shard-mem=1G", "--gres=shard:2", TWO),
        ("--shard-mem=1G", "--gres shard:2", TWO),
        ("--shard-mem=1G", "-G1", "none"),
        ("--gres=shard:1", "--shard-mem=10G", TWO),
        ("--gres=nvme:1,gpu:1", "--shard-m 10G", TWO),
        ("--gpus=1", "--shard-mem=10G", TWO),
        ("--gpus-per-node=1", "--shard-mem=10G", TWO),
        ("-n1 --gpus-per-task=1", "--shard-mem=10G", TWO),
        ("--gpus-per-node=0 --shard-mem=10G", "", TWO),  # as submitit writes it
        ("--shard-mem=10G", "--gres=gpu:0", TWO),
        ("--shard-mem=10G", "--gres=nvme:1", TWO),
        ("--shard-mem=10G", "-c2", TWO),
    ],
)
def test_the_command_line_beats_the_scripts_other_way_of_asking(cluster, lines, flags, cap):
    output = cluster.sbatch(f"#SBATCH {lines}\n{SHOW}; {SRUN} {SHOW}", *flags.split())
    assert caps(output) == [cap] * 2, output


def test_a_script_that_asks_in_both_ways_is_refused(cluster):
    script = cluster.work / "both.sh"
    script.write_text("#!/bin/sh\n#SBATCH --gres=shard:1\n#SBATCH --shard-mem=10G\n")
    result = cluster.run("sbatch", script)
    assert result.returncode == 1 and "cannot go with '--gres=shard:1'" in result.stderr


def test_it_works_where_path_lacks_slurms_commands(cluster):
    """As under cron and Open OnDemand."""
    sbatch, srun = shutil.which("sbatch"), cluster.folder / "bin/srun"
    script = f"#!/bin/sh\n{srun} --shard-mem=1G {SHOW}\n"
    (cluster.work / "portal.sh").write_text(script)
    line = f"PATH=/opt/portal/bin {sbatch} -J portal -o portal.out --shard-mem=10G portal.sh"
    shell(cluster, line)
    cluster.wait_until_empty("--name=portal")
    assert caps((cluster.work / "portal.out").read_text()) == [ONE]


@pytest.mark.skipif(slurm_release() < (23, 2), reason="Debian's Slurm 22.05 comes without scrontab")
def test_scrontab_refuses_it_and_takes_the_flag_that_the_refusal_names(cluster):
    def install(flag):
        (cluster.work / "crontab").write_text(f"#SCRON {flag}\n0 0 1 1 * true\n")
        result = cluster.run("scrontab", "crontab")
        return result, cluster.run("squeue", "-h", "-O", "tres-per-node:50").stdout

    result, queue = install("--shard-mem=5G")
    assert (result.returncode, queue) == (1, "")
    assert "does not work in scrontab" in result.stderr and "`shardguard fit SIZE --flags`" in result.stderr
    try:
        assert "shard:a100:1" in install(shell(cluster, "shardguard fit 5G --flags").strip())[1]
    finally:
        cluster.run("scrontab", "-r")


def test_a_reservation_brings_its_own_partition_and_the_job_has_the_size_there(cluster):
    create = ["create", "reservation=course", "StartTime=now", "Duration=5", "Nodes=n2", "Partition=small"]
    created = cluster.run("scontrol", *create, "Users=-root", user="root")  # 26.05 refuses the name `nobody`
    assert created.returncode == 0, cluster.log("slurmctld")[-1000:]
    try:
        assert caps(cluster.sbatch(SHOW, "--reservation=course", "--shard-mem=7G")) == ["7680"]
    finally:
        cluster.run("scontrol", "delete", "reservation=course", user="root")


def test_a_preferred_feature_replaces_the_constraint_and_the_job_has_the_size_there(cluster):
    features = ["update", "NodeName=n1", "AvailableFeatures=new", "ActiveFeatures=new"]
    assert cluster.run("scontrol", *features, user="root").returncode == 0
    output = cluster.sbatch(SHOW, "-pmixed", "--constraint=new", "--prefer=old", "--shard-mem=7G")
    assert int(*caps(output)) >= 7168
