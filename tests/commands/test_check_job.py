"""`shardguard check --job` through real srun, beside the simulated card's own peak."""

import shutil
import signal
import subprocess

import pytest

from shardguard.commands import main
from shardguard.sandbox.cluster import public_folder
from shardguard.sandbox.config import Layout
from simulator.cards import Kernel
from tests.commands.running import MIB, copy_of, report, rows, shardguard
from tests.helpers.clusters import wait_for
from tests.helpers.simgpu import SimulatedGpus

SHARE = 1280 * MIB  # just enough for two contexts and their trial budget
VIEW = {"total memory", "nvidia-smi"}
DRIVER = {"free memory", "count", "one process", "two processes", "env -i"}
HIDE_LEDGER = "export SHARDGUARD_LEDGER=/nonexistent/ledger"


def cards(folder, memory_mib=5120, **options):
    return SimulatedGpus(folder, [memory_mib], context_mib=520, channel_mib=9, reserved_mib=300, **options)


@pytest.fixture(scope="module")
def shared(start_module_cluster, installation):
    """n1 has 4 shards on its card, n2 has 10 and n3 has 1. The installation is a copy."""
    folder = public_folder("shardguard-check-")
    layouts = [Layout.of([gpu]) for gpu in (("a100", 4), ("t4", 10), ("l4", 1))]
    private = copy_of(installation, folder)
    yield start_module_cluster(gpus=cards(folder / "gpus"), layouts=layouts, installation=private)
    shutil.rmtree(folder)


@pytest.fixture
def cluster(shared, installation):
    """Its jobs get the copy's library, which a test may replace."""
    shared.configure("")
    yield shared
    shutil.copy(installation.guard, shared.installation.guard)
    shared.gpus.set_nvml_faults()
    shared.run("scancel", "--partition=gpu", user="root")
    shared.wait_until_empty()


def check(cluster, *arguments, status=0, share=SHARE, gpus=None, node="n1", env=None, **options):
    """The messages by level and topic. Whatever else happens, the card's peak must be within the share."""
    gpus = gpus or cluster.gpus
    gpus.reset_peaks()
    before = gpus.used()
    env = {"PATH": f"{gpus.folder}:{cluster.environment()['PATH']}", **gpus.env(), **(env or {})}
    place = ["--node", node] if node else []
    answer = report(cluster, "check", "--job", *place, *arguments, status=status, env=env, **options)
    assert gpus.peak() - before <= share
    assert (answer["ok"], answer["gpus"]) == (status == 0, [])
    found = {"ok": {}, "warning": {}, "fault": {}}
    for one in answer["checks"]:
        found[one["level"]][one["topic"]] = one["message"]
    return found


def advised_layers(cluster, found):
    keyword, plugin, layers, *rest = found["warning"]["plugstack"].split(": ")[1].split()
    present = (cluster.etc / "plugstack.conf").read_text().split()
    assert [keyword, plugin, *rest] == [word for word in present if not word.startswith("layers=")]
    return layers


def compile_library(source, target, *flags):
    command = ["cc", "-shared", "-fPIC", "-o", target, "-x", "c", "-", "-x", "none", *flags]
    subprocess.run(command, input=source, text=True, check=True)
    target.chmod(0o755)


def fake_smi(cluster, folder, script):
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "nvidia-smi").chmod(0o755)
    return {"PATH": f"{folder}:{cluster.environment()['PATH']}"}


def with_task_prolog(cluster, folder, line):
    """The variables that make srun run a task prolog which prints `line`."""
    path = cluster.environment()["PATH"]
    srun = f'exec {shutil.which("srun", path=path)} --task-prolog={folder}/prolog "$@"'
    for name, script in (("prolog", f"echo {line}"), ("srun", srun)):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    return {"PATH": f"{folder}:{path}"}


def cards_with_skewed_nvml(folder, difference):
    """NVML adds so many MiB to each process's figure."""
    gpus = cards(folder)
    nvml, inner = folder / "libnvidia-ml.so.1", folder / "inner.so"
    nvml.rename(inner)
    # The inner library has the wrapper's soname, so only its path tells them apart.
    compile_library("", folder / "stub.so", f"-Wl,-soname,{inner}")
    source = f"""
        #include <dlfcn.h>
        int nvmlDeviceGetComputeRunningProcesses_v3(void *card, unsigned *count, long (*list)[3]) {{
            int (*real)(void *, void *, void *) = dlsym(dlopen("{inner}", RTLD_NOW), __func__);
            int result = real(card, count, list);
            for (unsigned i = 0; !result && list && i < *count; i++)
                list[i][1] += {difference * MIB};
            return result;
        }}"""
    compile_library(source, nvml, "-Wl,--no-as-needed", folder / "stub.so", "-ldl")
    return gpus


def test_sound_layers_pass_every_check_and_the_card_and_driver_are_named(cluster):
    found = check(cluster)
    assert set(found["ok"]) == {"job", *VIEW, *DRIVER} and not found["warning"]
    assert "on n1: Simulated GPU, driver 595.45.04; 1 of 4 shards, a budget of 1280 MiB" in found["ok"]["job"]
    assert found["ok"]["count"] == "the library counts 658 MiB for a process, and NVML 648 MiB"
    assert cluster.gpus.peak() == (2 * 529 + 128) * MIB


def test_the_admin_sees_no_notice_refusal_or_receipt(cluster):
    result = shardguard(cluster, "check", "--job", "--gres=shard:a100:2", "--partition=other")
    assert result.returncode == 0
    assert [line for line in result.stderr.splitlines() if "in the queue" not in line] == [
        "shardguard: running a job to test the layers: srun --gres=shard:a100:2 --partition=other --time=2"
    ]
    assert "ok one process refused at 658 MiB of a trial budget of 658 MiB" in rows(result.stdout)
    assert "shardguard:" not in result.stdout


@pytest.mark.parametrize("option", ["on", "off"])
def test_inside_a_job_it_gets_a_job_and_a_share_of_its_own(cluster, option):
    found = check(cluster, inside=["srun", "-w", "n1", "--gres=shard:2", f"--shardguard={option}"])
    assert "1 of 4 shards" in found["ok"]["job"] and set(found["ok"]) == {"job", *VIEW, *DRIVER}


def test_a_library_that_does_nothing_fails_every_check(cluster):
    cluster.configure("headroom=1G quiet=yes")
    compile_library("", cluster.installation.guard)
    found = check(cluster, status=1)
    assert set(found["fault"]) == VIEW | DRIVER
    assert all(found["fault"][topic].startswith("the view layer does not hold") for topic in VIEW)
    assert all(found["fault"][topic].startswith("the driver layer does not hold") for topic in DRIVER)
    assert advised_layers(cluster, found) == "layers=env,python"
    assert cluster.gpus.peak() == (2 * 529 + 144) * MIB


@pytest.mark.parametrize(
    "kernel", [Kernel(alloc_size=56), Kernel(video_class=0x4F), Kernel(has_device=False)], ids=str
)
def test_a_driver_that_the_library_does_not_know_is_a_fault(cluster, public_path, kernel):
    cluster.configure("layers=driver,view")
    found = check(cluster, gpus=cards(public_path, kernel=kernel), status=1)
    assert "count" in found["fault"] and "plugstack" in found["warning"]
    assert advised_layers(cluster, found) == "layers=env,python"


def test_a_cuda_error_that_comes_without_the_library_too_is_not_blamed_on_it(cluster, public_path):
    gpus, inner = cards(public_path), public_path / "inner.so"
    (public_path / "libcuda.so.1").rename(inner)
    compile_library("", public_path / "stub.so", f"-Wl,-soname,{inner}")
    source = "int cuDevicePrimaryCtxRetain(void) { return 999; }"
    compile_library(source, public_path / "libcuda.so.1", "-Wl,--no-as-needed", public_path / "stub.so")
    found = check(cluster, gpus=gpus, status=1)
    assert "CUDA fails without the driver layer too" in found["warning"]["count"]
    assert "plugstack" not in found["warning"] and set(found["fault"]) == {"job"}


def test_where_the_ledger_is_hidden_one_process_is_held_but_two_are_not(cluster, public_path):
    found = check(cluster, status=1, env=with_task_prolog(cluster, public_path, HIDE_LEDGER))
    assert set(found["fault"]) == {"count", "two processes"} and "one process" in found["ok"]
    assert "cannot read its ledger '/nonexistent/ledger'" in found["fault"]["count"]


@pytest.mark.parametrize("difference", [32, -32])
def test_a_count_that_differs_from_nvmls_is_a_fault(cluster, public_path, difference):
    gpus = cards_with_skewed_nvml(public_path, difference)
    found = check(cluster, gpus=gpus, status=1)
    assert set(found["fault"]) == {"count"}
    assert found["fault"]["count"].endswith(f"counts 658 MiB for a process, and NVML {648 + difference} MiB")


def test_a_refusal_before_the_budget_is_reached_is_a_fault(cluster, public_path):
    """Without the ledger NVML is the judge, and here it says that a context is smaller than its charge."""
    gpus, env = cards_with_skewed_nvml(public_path, -32), with_task_prolog(cluster, public_path, HIDE_LEDGER)
    found = check(cluster, "--gres=shard:2", gpus=gpus, env=env, status=1)
    assert found["fault"]["one process"].endswith("refused at only 594 MiB of a trial budget of 626 MiB")


def test_where_only_nvidia_smi_shows_the_whole_card_the_driver_layer_is_kept(cluster, public_path):
    found = check(cluster, status=1, env=fake_smi(cluster, public_path, "echo 5420"))
    assert found["fault"] == {
        "nvidia-smi": "the view layer does not hold: nvidia-smi shows a GPU of 5420 MiB instead of 1280 MiB"
    }
    assert advised_layers(cluster, found) == "layers=env,python,driver"
    cluster.configure("layers=env,python,driver")
    found = check(cluster, env=fake_smi(cluster, public_path, "echo 5420"))
    assert set(found["ok"]) == {"job", *DRIVER} and set(found["warning"]) == VIEW


def test_a_share_too_small_for_two_contexts_is_told_what_to_ask_for(cluster):
    compile_library("", cluster.installation.guard)
    found = check(cluster, "--gres=shard:t4:2", node=None, share=1024 * MIB, status=1)
    assert found["warning"]["two processes"].endswith("the share is 1 GiB; add --gres=shard:t4:3")
    assert "one process" in found["fault"]


def test_a_share_too_small_for_any_context_is_no_success(cluster):
    found = check(cluster, node="n2", share=0, status=1)
    assert set(found["warning"]) == DRIVER
    assert found["fault"] == {"job": "no check of the driver layer could be made"}


def test_a_line_that_overstates_the_card_does_not_raise_what_the_job_takes(start_cluster, public_path):
    """slurmd is shown no driver, so that the inventory has no size to overrule the line."""
    gpus, cluster = cards(public_path), start_cluster("gpu_memory=10G", layouts=[Layout.of([("t4", 10)])])
    found = check(cluster, "--gres=shard:t4:2", gpus=gpus, share=1024 * MIB)
    assert "the share is 1 GiB" in found["warning"]["two processes"]
    cluster.configure("gpu_memory=80G")
    assert "correct gpu_memory=" in check(cluster, gpus=gpus, share=0, status=1)["fault"]["job"]


def test_a_card_that_a_neighbour_has_filled_is_not_taken_for_a_refusal(cluster):
    with cluster.gpus.pretend(1, 5120 - 529 - 128):
        compile_library("", cluster.installation.guard)
        found = check(cluster, status=1)
    assert "the card ran out of memory" in found["warning"]["one process"]
    assert "no room for a CUDA context" in found["warning"]["two processes"]
    assert "no more free than the budget" in found["warning"]["free memory"]


@pytest.mark.parametrize("fault", ["host_pids", "use_unknown", "init"])
def test_without_nvmls_figure_the_count_is_not_checked_and_the_refusals_still_are(cluster, fault):
    cluster.gpus.set_nvml_faults(fault)
    found = check(cluster, "--gres=shard:2", share=2 * SHARE)
    assert found["warning"]["count"] == "not checked: NVML does not tell this process's memory"
    assert {"one process", "two processes", "env -i"} <= set(found["ok"])


def test_without_nvidia_smi_that_is_not_checked(cluster, public_path):
    for name in ("srun", "sinfo"):
        (public_path / name).symlink_to(shutil.which(name, path=cluster.environment()["PATH"]))
    found = check(cluster, env={"PATH": str(public_path)})
    assert list(found["warning"]) == ["nvidia-smi"] and "cannot run" in found["warning"]["nvidia-smi"]


def test_on_unified_memory_only_nvidia_smi_is_not_checked(cluster, public_path):
    found = check(cluster, gpus=cards(public_path, unified=[0]))
    assert list(found["warning"]) == ["nvidia-smi"] and "gives no size" in found["warning"]["nvidia-smi"]


def test_a_hanging_driver_ends_in_a_time_out_that_blames_no_layer(cluster):
    cluster.gpus.set_nvml_faults("hang")
    found = check(cluster, "--timeout=3", status=1)
    assert "did not answer within 3 s" in found["fault"]["job"] and not found["warning"]


def test_a_node_without_cuda_is_a_fault(cluster, public_path):
    gpus = cards(public_path)
    (public_path / "libcuda.so.1").write_text("")
    assert "a CUDA program ended with status 1" in check(cluster, gpus=gpus, status=1)["fault"]["job"]


@pytest.mark.parametrize(
    ("settings", "arguments", "says"),
    [
        ("exempt_users=USER", "", "not capped, because the site exempts this user"),
        ("", "--node=n3", "not capped, because the step holds every shard"),
        ("", "--node=nosuch", "Slurm lists no shards on nosuch"),
        ("", "--gres=shard:h100:1", "Slurm lists no shards of the type h100"),
        ("", "--partition=nosuch", "nvalid partition"),
        ("layers=env,python", "", "does not have the driver layer"),
        (None, "", "the plugin is not enabled"),
    ],
)
def test_where_nothing_can_be_verified_it_says_why_and_fails(cluster, settings, arguments, says):
    user = cluster.run("id", "-un").stdout.strip()
    cluster.configure(settings and settings.replace("USER", user))
    found = check(cluster, *arguments.split(), node=None if arguments else "n1", share=0, status=1)
    assert says in found["fault"]["job"] and not found["ok"]


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("unset SLURM_SHARDGUARD_DECISION", "the plugin did not act on the job"),
        ("export SLURM_SHARDGUARD_DECISION=job=1 layers=env,python", "the driver layer stands aside"),
    ],
)
def test_a_node_that_gives_the_job_no_driver_layer_is_no_success(cluster, public_path, line, says):
    found = check(cluster, share=0, status=1, env=with_task_prolog(cluster, public_path, line))
    assert says in found["fault"]["job"] and not found["ok"]


def test_a_cluster_without_shards_gets_no_job(start_cluster):
    result = shardguard(start_cluster("", layouts=[Layout.of([("a100", 0)])]), "check", "--job")
    assert (result.returncode, result.stderr) == (1, "") and "Slurm lists no shards;" in result.stdout


def test_a_job_that_is_cancelled_midway_is_no_success(cluster, public_path):
    script = "sleep 3; scancel $SLURM_JOB_ID; sleep 600"  # srun drops the output that is still on its way
    found = check(cluster, status=1, env=fake_smi(cluster, public_path, script))
    assert "total memory" in found["ok"] and "the job ended early" in found["fault"]["job"]


@pytest.mark.parametrize("settings", ["partitions=other", "mode=report"])
def test_it_tests_the_gpus_before_the_site_enforces_there(cluster, settings):
    cluster.configure(settings)
    assert set(check(cluster, "--partition=gpu")["ok"]) == {"job", *VIEW, *DRIVER}


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
@pytest.mark.parametrize("is_queued", [True, False])
def test_an_interruption_leaves_no_job_behind(cluster, is_queued, number, status):
    others = [cluster.hold("-w", "n1", "--gres=shard:4")] if is_queued else []
    cluster.gpus.set_nvml_faults("hang")
    command = ["env", "--default-signal=INT", cluster.installation.command]
    command += ["check", "--job", "--node=n1", "--timeout=600"]
    with cluster.popen(*command) as running:
        if is_queued:
            assert any("is waiting in the queue; Ctrl-C cancels it" in line for line in running.stderr)
        else:
            wait_for(lambda: cluster.running("check.worker"))
        running.send_signal(number)
        assert running.wait(60) == status
    wait_for(lambda: cluster.run("squeue", "-h", "-o", "%i").stdout.split() == others)
    wait_for(lambda: not cluster.running("check.worker"))


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("--job --health", "--health: not allowed with argument --job"),
        ("--job --plugstack draft.conf", "takes no --plugstack"),
        ("--gres=shard:2", "only with --job"),
        ("--job --gres=gpu:1", "expected shard[:TYPE]:N"),
    ],
)
def test_flags_that_make_no_sense_together_are_refused(capsys, arguments, says):
    with pytest.raises(SystemExit) as stop:
        main.main(["check", *arguments.split()])
    assert stop.value.code == 2 and says in capsys.readouterr().err


@pytest.mark.parametrize(
    ("how", "said"),
    [
        (
            "taken",
            "not checked: the driver takes time slices of 1024 and 3072 microseconds, but the GPU runs no",
        ),
        (
            "only_usual",
            "the driver refuses time slices of 1024 and 3072 microseconds, so jobs run as without",
        ),
        ("mps", "contexts get no time slice of their own here, as under MPS, so jobs run as without"),
    ],
)
def test_with_compute_share_it_says_what_it_can_tell_of_time_slices(cluster, public_path, how, said):
    cluster.configure("compute=share")
    gpus = cards(public_path / "gpus")
    gpus.set_slicing(how)
    found = check(cluster, gpus=gpus)
    assert found["warning"].pop("compute").startswith(said)
    assert (set(found["ok"]), found["warning"]) == ({"job", *VIEW, *DRIVER}, {})
