"""The notice is one short line that says what the job has, through real srun."""

import pytest

from shardguard.sandbox.config import Layout
from tests.cluster.shorthand import SRUN, said

ONE_SHARD = "(1 of 4 shards of a 16 GiB a100)"
LONG_TYPE = "nvidia_rtx_pro_6000_blackwell_server_edition"


@pytest.fixture(scope="module")
def shared_cluster(start_module_cluster):
    two = Layout.of([("a100", 4)] * 2)
    return start_module_cluster(layouts=[two, two, Layout.of([(LONG_TYPE, 4)])])


def notices(output):
    lines = said(output)
    assert all(len(line) <= 100 for line in lines), lines
    return [line.removeprefix("shardguard: ") for line in lines]


@pytest.mark.parametrize(
    ("settings", "flags", "notice"),
    [
        ("", "--gres=shard:1", f"this job has 4 GiB of GPU memory {ONE_SHARD}"),
        ("allow_off=no", "--gres=shard:1", f"this job has 4 GiB of GPU memory {ONE_SHARD}"),
        (
            "layers=env,python",
            "--gres=shard:1",
            f"this job has 4 GiB of GPU memory, 3.5 GiB per process {ONE_SHARD}",
        ),
        ("", "--gres=shard:1 -n2", f"this job has 4 GiB of GPU memory, 1.5 GiB per process {ONE_SHARD}"),
        ("layers=driver", "--gres=shard:1 -n2", f"this job has 4 GiB of GPU memory {ONE_SHARD}"),
        ("mode=report", "--gres=shard:1", f"report mode: this job would get 4 GiB of GPU memory {ONE_SHARD}"),
        (
            "mode=report",
            "--gres=shard:1 -n2",
            "report mode: this job would get 4 GiB of GPU memory, 1.5 GiB per process (1 of 4 shards)",
        ),
        ("", "--gres=shard:1 -N2 -w n[1-2]", f"this job has 4 GiB of GPU memory per node {ONE_SHARD}"),
        ("", f"--gres=shard:{LONG_TYPE}:1 -w n3", "this job has 4 GiB of GPU memory (1 of 4 shards)"),
    ],
)
def test_it_says_what_the_job_has(cluster, settings, flags, notice):
    cluster.configure(f"gpu_memory=16G {settings}")
    assert set(notices(cluster.run("srun", "-w", "n1", *flags.split(), "true").stderr)) == {notice}


@pytest.mark.parametrize(("tasks", "each"), [("-n1", ""), ("-n2", ", 12.5% per process")])
def test_where_the_size_is_unknown_it_gives_parts_of_the_real_card(cluster, tasks, each):
    cluster.configure("")
    assert notices(cluster.srun("-wn1", "--gres=shard:1", tasks).stderr) == [
        f"this job has 25% of the GPU's memory{each} (1 of 4 shards of one a100)"
    ]


def test_a_step_with_a_part_of_the_jobs_shards_is_told_its_own(cluster):
    output = cluster.sbatch(f"{SRUN} true; {SRUN} --gres=shard:1 true", "-wn1", "--gres=shard:3")
    assert notices(output) == [
        "this job has 12 GiB of GPU memory (3 of 4 shards of a 16 GiB a100)",
        f"this step has 4 GiB of GPU memory {ONE_SHARD}",
    ]


def test_help_tells_how_to_opt_out(cluster):
    assert "opt out (off)" in " ".join(cluster.run("srun", "--help").stdout.split())
    assert "--shardguard=off" in cluster.run("shardguard", "--help").stdout


@pytest.mark.parametrize(
    ("settings", "flag", "offers"),
    [
        ("", "on", True),
        ("allow_off=no", "on", False),
        ("", "off", False),
        ("mode=report", "quiet", False),
        ("mode=report", "on", True),
    ],
)
def test_explain_offers_an_opt_out_only_where_it_would_change_something(cluster, settings, flag, offers):
    cluster.configure(f"gpu_memory=16G {settings}")
    run = cluster.run("srun", "-wn1", "--gres=shard:1", f"--shardguard={flag}", "shardguard", "explain")
    assert run.returncode == 0 and ("--shardguard=off" in run.stdout) == offers, run.stdout
