"""MIG instances, AMD's cards and unified memory, through a sandbox's srun with the site's own AutoDetect."""

import subprocess

import pytest

from shardguard.inventory.device import AMD, NVIDIA
from shardguard.sandbox.config import Layout
from tests.hardware import machine
from tests.hardware.each_gpu import MIB, TORCH_TAKER, check_cuda_jobs, each_gpu, greedy_job
from tests.helpers.clusters import wait_for

JAX_LIMIT = "import jax; print(jax.devices('gpu')[0].memory_stats()['bytes_limit'] >> 20)"


@pytest.fixture
def cards(runner):
    """Those that Slurm can give out. A card in MIG mode is there as its instances."""
    return [card for card in runner.cards if card.uuid or not card.mig]


def need(found, what):
    if not found:
        pytest.skip(f"no {what} here")
    return found


def detected(start_cluster, cards, plugin, settings=""):
    if machine.KIT:
        pytest.skip(f"the kit's Slurm has no AutoDetect={plugin}; run `make test-gpu` with the site's")
    lines = (f"AutoDetect={plugin}", f"Name=shard Count={4 * len(cards)}")
    layout = Layout(f"gpu:{len(cards)},shard:{4 * len(cards)}", lines)
    cluster = start_cluster(f"on_error=fail {settings}", layouts=[layout])
    expected = sorted((card.uuid, card.memory) for card in cards)
    wait_for(lambda: sorted((gpu.uuid, gpu.memory) for gpu in cluster.devices()) == expected, timeout=120)
    return cluster


def test_each_mig_instance_and_whole_card_holds_its_job(cards, request):
    need([card for card in cards if card.mig], "MIG instance")
    listing = subprocess.check_output(["nvidia-smi", "-L"], text=True)
    own = [card for card in cards if card.vendor == NVIDIA]
    assert all(card.uuid in listing for card in own)
    cluster = detected(request.getfixturevalue("start_cluster"), own, "nvml")
    assert len(check_cuda_jobs(cluster)) == len(own)


def test_a_gpu_with_unified_memory_holds_its_job_to_a_share_of_gpu_memory(cards, request):
    own = need([card for card in cards if card.vendor == NVIDIA and not card.memory], "GPU without a size")
    cluster = detected(request.getfixturevalue("start_cluster"), own, "nvml", "gpu_memory=16G")
    assert check_cuda_jobs(cluster) == [8192] * len(own)


@pytest.fixture
def amd(cards, request):
    own = need([card for card in cards if card.vendor == AMD], "AMD GPU")
    return detected(request.getfixturevalue("start_cluster"), own, "rsmi")


def test_pytorch_for_rocm_sees_the_true_card_and_is_capped(amd):
    machine.need("torch")
    for gpu in each_gpu(amd):
        budget = gpu.memory // 2 // MIB
        with greedy_job(amd, budget, machine.PYTHON, TORCH_TAKER) as (seen, taken, used):
            print(f"{gpu.uuid}: budget {budget} MiB, seen {seen}, taken {taken}, used {used}")
            assert seen == pytest.approx(2 * budget, rel=0.01)
            assert budget - 1024 < taken <= budget - 512
            assert taken <= used < taken + 2048


def test_jax_for_rocm_is_capped(amd):
    machine.need("jax")
    for gpu in each_gpu(amd):
        result = amd.run("srun", "--gres=shard:2", machine.PYTHON, "-c", JAX_LIMIT)
        assert result.returncode == 0, result.stderr
        assert int(result.stdout) == pytest.approx(gpu.memory // 2 // MIB - 512, rel=0.01)
