"""The default layers and a job's own choice of layers, through real srun over the simulated GPU."""

import re
import subprocess

import pytest

from shardguard.sandbox.config import Layout
from tests.cluster.shorthand import NOTICE, ONE, SRUN, said
from tests.helpers import debs
from tests.helpers.prepared import prepared
from tests.helpers.simgpu import MIB, SimulatedGpus

SHARD = "--gres=shard:1"
ALL = "env+python+driver+view"
TWO_LAYERS = "layers=env,python"


@pytest.fixture(scope="module")
def node(start_module_cluster, public_module_path):
    return start_module_cluster(gpus=SimulatedGpus(public_module_path / "gpus", [16384], context_mib=700))


@pytest.fixture
def cluster(node):
    node.configure("")
    node.gpus.reset_peaks()
    return node


def greedy(cluster, *flags):
    """The size of the card that a CUDA program sees, and what it gets, in MiB."""
    run = cluster.run("srun", SHARD, *flags, cluster.gpus.take_gpu_memory, "--block=4")
    return tuple(map(int, re.findall(r"(\d+) MiB", run.stdout)))


def test_a_job_sees_its_budget_less_the_reserve_as_the_card_and_its_context_counts(cluster):
    assert greedy(cluster) == (4096 - 900, 4096 - 700)
    assert cluster.gpus.peak() == 4096 * MIB


def test_with_no_settings_two_processes_together_are_held_to_the_budget(cluster):
    take = f"{cluster.gpus.take_gpu_memory} --block=4"
    script = f"mkfifo end$$; {take} --hold 2000 <end$$ | {{ exec 3>end$$; head -2; {take} </dev/null; }}"
    output = cluster.run("srun", SHARD, "sh", "-c", script).stdout
    assert re.findall(r"^(took|out of memory after) (\d+)", output, re.M) == [
        ("took", "2000"),
        ("out of memory after", str(4096 - 2000 - 2 * 700)),
    ]
    assert cluster.gpus.peak() == 4096 * MIB


def test_a_fraction_is_of_the_real_card_and_the_notice_gives_the_budget(cluster):
    run = cluster.srun(SHARD)
    assert run.env["PYTORCH_ALLOC_CONF"] == f"per_process_memory_fraction:{ONE}"
    assert (run.env["SHARDGUARD_FRACTION"], run.env["SHARDGUARD_LIMIT_MB"]) == (ONE, "3584")
    assert said(run.stderr) == [NOTICE]


def test_the_library_still_gives_the_share(cluster, installation):
    show = ["/usr/bin/python3", "-c", "import shardguard; print(shardguard.fraction())"]
    run = cluster.run("srun", SHARD, *show, env={"PYTHONPATH": str(installation.packages)})
    assert run.stdout.split() == ["0.25"], run.stderr


def test_our_commands_see_the_true_card_from_inside_a_job(cluster):
    script = f"{cluster.gpus.nvidia_smi} --query-gpu=memory.total --format=csv,noheader; shardguard status"
    seen, *status = cluster.run("srun", SHARD, "sh", "-c", script).stdout.splitlines()
    assert seen == "4096 MiB" and "16384 MiB" in " ".join(status)


@pytest.mark.parametrize(
    ("line", "value", "total", "taken", "fraction"),
    [
        (TWO_LAYERS, f"layers={ALL}", 3196, 3396, ONE),
        (f"{TWO_LAYERS} allow_off=no", f"layers={ALL}", 3196, 3396, ONE),
        (TWO_LAYERS, "layers=driver+env", 16384, 3396, ONE),
        ("", "layers=env+python", 16384, 15684, ONE),
        ("", "layers=env+driver+view,procs=2,quiet", 3196, 3396, "0.09375"),
        ("allow_off=no", "layers=env", 3196, 3396, ONE),
    ],
)
def test_a_job_may_add_a_layer_and_drop_one_where_it_may_opt_out(
    cluster, line, value, total, taken, fraction
):
    cluster.configure(line)
    assert greedy(cluster, f"--shardguard={value}") == (total, taken)
    assert cluster.srun(SHARD, f"--shardguard={value}").env["SHARDGUARD_FRACTION"] == fraction


def test_a_job_is_told_that_it_may_not_drop_a_layer_even_when_quiet(cluster):
    cluster.configure("allow_off=no")
    told = "this site does not let a job drop a layer (allow_off=no)"
    assert said(cluster.srun(SHARD, "--shardguard=layers=env").stderr) == [NOTICE, f"shardguard: {told}"]
    assert said(cluster.srun(SHARD, "--shardguard=layers=env,quiet").stderr) == [f"shardguard: {told}"]


def test_quiet_drops_the_notice_and_keeps_the_refusal(cluster):
    (line,) = said(cluster.run("srun", SHARD, "--shardguard=quiet", cluster.gpus.take_gpu_memory).stderr)
    assert "refused" in line


def test_layers_that_a_batch_job_adds_hold_its_steps_to_one_budget(cluster):
    cluster.configure(TWO_LAYERS)
    step = f"{SRUN} --overlap {cluster.gpus.take_gpu_memory} --hold 2000"
    script = f"#SBATCH --shardguard=layers={ALL}\nmkfifo end$$\n"
    script += f"{step} <end$$ | {{ exec 3>end$$; head -2; {step} </dev/null; }}"
    output = cluster.sbatch(script, SHARD)
    assert re.findall("^(took|out of memory)", output, re.M) == ["took", "out of memory"]
    assert cluster.gpus.peak() <= 4096 * MIB


@pytest.mark.parametrize(
    "value", ["layers=view", "layers=", "layers=env,python", "layers=env+cuda", "quiet,"]
)
def test_bad_layers_stop_srun(cluster, value):
    run = cluster.run("srun", SHARD, f"--shardguard={value}", "true")
    assert run.returncode and "layers=A+B (of env, python, driver and view, which needs driver)" in run.stderr


@pytest.mark.parametrize(("line", "fraction"), [(TWO_LAYERS, ONE), ("", "1.000000000")])
def test_a_script_reads_the_cap_as_a_fraction_of_the_card_that_it_sees(cluster, line, fraction):
    cluster.configure(line)
    assert cluster.run("srun", SHARD, "sh", "-c", "echo $SHARDGUARD_FRACTION").stdout.split() == [fraction]


def _unpack_mpich(folder):
    """slurmd has brought hwloc and Slurm's library. MPICH 5 also needs the Level Zero loader."""
    folder.mkdir()
    download = "apt-get download -qq mpich $(apt-cache depends mpich | grep -ow libze1)"
    subprocess.run(download, shell=True, cwd=folder, check=True)
    debs.extract(folder)


def test_each_rank_of_mpich_is_held_to_its_own_nodes_share(start_cluster, public_path):
    """mpiexec starts a proxy on each node with srun, and then gives every rank the first node's variables."""
    mpich = prepared("mpich", _unpack_mpich)
    mpiexec, libraries = mpich / "usr/bin/mpiexec.hydra", debs.library_path(mpich)
    gpus = SimulatedGpus(public_path / "gpus", [16384], context_mib=700)
    layouts = [Layout.of([("a100", 8)]), Layout.of([("a100", 2)])]
    cluster = start_cluster("", gpus=gpus, layouts=layouts)
    rank = f"{gpus.take_gpu_memory} --block=4 | xargs echo rank $PMI_RANK"
    script = f"{mpiexec} -launcher slurm -localhost 127.0.0.1 -ppn 1 -n 2 sh -c '{rank}'"
    env = {"LD_PRELOAD": str(cluster.loopback)}
    output = cluster.sbatch(f"export LD_LIBRARY_PATH+=:{libraries}; {script}", "-N2", SHARD, env=env)
    assert sorted(re.findall(r"rank (\d) .*: (\d+) MiB .* (\d+) MiB", output)) == [
        ("0", str(2048 - 900), str(2048 - 700)),
        ("1", str(8192 - 900), str(8192 - 700)),
    ], output
    assert "ledger" not in output
