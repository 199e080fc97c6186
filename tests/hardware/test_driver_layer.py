"""The driver layer on a real GPU, against NVML's figure for each process. `pytest -rP` shows the figures."""

import contextlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.guard import ways
from tests.guard.job import Job, share
from tests.guard.probe import MIB, OUT, ROUTES, SUCCESS, DriverError, RefusedError
from tests.guard.toolchain import NATIVE, PROGRAMS
from tests.guard.ways import located, shape

BUDGET, CONTEXT = 4096, 512
ROOM = BUDGET - CONTEXT
# What a context, its libraries' code and its threads' stacks may really take.
LARGEST_CONTEXT = 1024
STACK_SIZE = 0  # a CUlimit


def real_job(folder, real_gpu, **variables):
    shares = [share(real_gpu.uuid, real_gpu.uuid, real_gpu.memory_mib, real_gpu.memory_mib, BUDGET)]
    return Job(
        folder, NATIVE, shares, CONTEXT, {**os.environ, "CUDA_VISIBLE_DEVICES": real_gpu.uuid, **variables}
    )


@pytest.fixture
def job(tmp_path, real_gpu):
    """It cannot load NVML, so a context costs the flat headroom, and no survey hides a wrong charge."""
    (tmp_path / "libnvidia-ml.so.1").touch()
    job = real_job(tmp_path, real_gpu, LD_LIBRARY_PATH=f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}")
    yield job
    job.end()


@pytest.fixture
def exact(tmp_path, real_gpu):
    """With NVML, as jobs usually are."""
    job = real_job(tmp_path, real_gpu)
    yield job
    job.end()


@pytest.fixture
def viewed(exact):
    exact.view = True
    return exact


@pytest.fixture(scope="module")
def really_held(real_gpu):
    """Gives the MiB that these processes hold."""
    import pynvml

    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByUUID(real_gpu.uuid)

    def measure(*processes):
        held = {entry.pid: entry.usedGpuMemory for entry in pynvml.nvmlDeviceGetComputeRunningProcesses(card)}
        return sum(held[getattr(process, "process", process).pid] for process in processes) / MIB

    yield measure
    pynvml.nvmlShutdown()


@pytest.mark.parametrize("route", ROUTES)
def test_each_way_to_allocate_stops_at_the_budget_and_gives_it_back(job, really_held, route):
    process = job.start(route=route)
    context = really_held(process)
    print(f"a bare context takes {context} MiB")
    for way in ways.WAYS:
        frees = []
        got = process.fill(256, lambda mib, way=way, frees=frees: frees.append(way(process, mib)))
        held = really_held(process) - context
        print(way.__name__, got, held)
        assert got == ROOM, way.__name__
        assert way is ways.managed or abs(held - ROOM) <= 32, way.__name__  # NVML misses managed memory
        for free in frees:
            free()
        assert process.free_mib() == ROOM, way.__name__


SHAPES = {
    "odd": shape(3001, 1501),
    "bytes": shape(5000, 4100, form=0x01),
    "narrow": shape(1, 32768),
    "flat": shape(16384, 9, channels=4),
    "volume": shape(130, 130, 130),
    "layers": shape(600, 600, 9, flags=0x01),
}


def test_charges_are_close_to_what_the_card_loses(job, really_held):
    process = job.start()
    sizes = [(300_000, 600), (MIB, 100), (MIB + 1, 100), (3 * MIB, 50), (20 * MIB + 1, 20)]
    cases = {f"{size} bytes": (count, process.cuMemAlloc_v2, size) for size, count in sizes}
    cases["pooled"] = (100, process.cuMemAllocAsync, MIB + 1, 0)
    cases.update({name: (12, process.cuArray3DCreate_v2, form) for name, form in SHAPES.items()})
    cases["mipmap"] = (12, process.cuMipmappedArrayCreate, shape(2048, 2048), 12)
    ratios = {}
    for name, (count, allocate, *arguments) in cases.items():
        free, held = process.free_mib(), really_held(process)
        for _ in range(count):
            allocate(OUT, *arguments)
        ratios[name] = round((free - process.free_mib()) / (really_held(process) - held), 3)
    print("charged over lost:", ratios)
    for name, ratio in ratios.items():
        estimated = name in SHAPES or name == "mipmap"
        assert 0.5 <= ratio <= 2 if estimated else 0.8 <= ratio <= 1.1, ratios


COMPRESSED = ways.compressed_shapes(4096)


@pytest.mark.parametrize("name", COMPRESSED)
def test_a_block_compressed_array_is_charged_what_the_card_loses(job, really_held, name):
    """The shapes need no padding, so the bound is tight enough to tell 4 bits a texel from 8."""
    description, _ = COMPRESSED[name]
    control = job.start(LD_PRELOAD=None)
    try:
        control.cuArray3DCreate_v2(OUT, description)
    except DriverError as error:
        assert "view" not in name
        pytest.skip(f"this driver makes no {name} array, without the library either: error {error.args[0]}")
    process = job.start()
    free, held = process.free_mib(), really_held(process)
    for _ in range(24):
        process.cuArray3DCreate_v2(OUT, description)
    charged, lost = free - process.free_mib(), really_held(process) - held
    print(f"{name}: charged {charged} MiB, and the card lost {lost}")
    assert charged == pytest.approx(lost, rel=0.2)


def test_a_pool_gives_its_memory_to_other_processes_at_a_synchronisation(job):
    first, second = job.start(), job.start()
    ways.stream_ordered(first, 2048)()
    assert second.free_mib() == ROOM - CONTEXT


def test_a_pool_that_keeps_everything_is_trimmed_before_a_refusal(job):
    process = job.start()
    ways.keep_everything(process, process.cuDeviceGetDefaultMemPool(OUT, 0))
    ways.stream_ordered(process, 3072)()
    assert process.free_mib() == ROOM - 3072
    process.allocate(ROOM)


def test_contexts_give_back_their_own_memory_and_no_other(job, really_held):
    process = job.start()
    created = process.cuCtxCreate_v2(OUT, 0, 0)
    ways.virtual(process, 256), ways.stream_ordered(process, 256), ways.plain(process, 512)
    process.cuCtxSynchronize()
    process.cuCtxDestroy_v2(created)
    ways.array_3d(process, 1024)
    assert process.free_mib() == ROOM - 1536
    held = really_held(process)
    process.cuDevicePrimaryCtxReset_v2(0)
    assert process.start().free_mib() == ROOM - 512
    assert really_held(process) == pytest.approx(held - 1024, abs=32)


def test_one_call_unmaps_many_mappings(job, really_held):
    process, size = job.start(), 256 * MIB
    context, address = really_held(process), process.cuMemAddressReserve(OUT, 4 * size, 0, 0, 0)
    for i in range(4):
        handle = process.cuMemCreate(OUT, size, located(), 0)
        process.cuMemMap(address + i * size, size, 0, handle, 0)
        process.cuMemRelease(handle)
    kept = process.cuMemRetainAllocationHandle(OUT, address)
    process.cuMemUnmap(address, 4 * size)
    assert (process.free_mib(), really_held(process)) == (ROOM - 256, pytest.approx(context + 256, abs=8))
    process.cuMemRelease(kept)
    assert process.free_mib() == ROOM


def test_threads_that_churn_end_at_the_starting_balance(job):
    process = job.start()
    assert process.run("churn", process.context, 4, 300, 300 * MIB, 1, 1) % 2**32 == 0
    process.cuCtxSynchronize()
    assert process.free_mib() == ROOM


def test_processes_share_one_budget_and_a_killed_one_leaves_its_part(job, really_held):
    first, second, third = (job.start() for _ in range(3))
    contexts = really_held(first, second, third)
    first.allocate(1024)
    assert (second.fill(256), third.fill(256)) == (BUDGET - 3 * CONTEXT - 1024, 0)
    assert really_held(first, second, third) - contexts == pytest.approx(BUDGET - 3 * CONTEXT, abs=8)
    with pytest.raises(RefusedError):
        job.start()
    first.kill()
    assert third.fill(256) == 1024 + CONTEXT


def test_a_context_is_charged_what_nvml_shows(exact, really_held):
    process = exact.start()
    print(f"a bare context takes {really_held(process)} MiB")
    assert process.free_mib() == pytest.approx(BUDGET - really_held(process), abs=2)
    process.fill(256), process.fill(2)
    assert BUDGET - 4 <= really_held(process) <= BUDGET


def test_what_a_context_takes_later_is_charged_while_its_process_is_idle(exact, really_held):
    idle, busy = exact.start(), exact.start()
    before = really_held(idle)
    idle.cuCtxSetLimit(STACK_SIZE, 2048)  # for every thread that the GPU can hold, and at once
    assert really_held(idle) > before + 16
    busy.fill(256), busy.fill(2)
    assert BUDGET - 4 <= really_held(idle, busy) <= BUDGET


def test_racing_contexts_end_within_the_budget_and_no_more_would_fit(exact, really_held):
    racers = [exact.process() for _ in range(32)]
    for racer in racers:
        racer.cuInit(0), racer.address("cuDevicePrimaryCtxRetain")
    for racer in racers:
        racer.send(racer.address("cuDevicePrimaryCtxRetain"), OUT, 0)
    winners = [racer for racer in racers if racer.receive()[0] % 2**32 == SUCCESS]
    held = really_held(*winners)
    print(f"{len(winners)} contexts hold {held} MiB")
    assert held <= BUDGET
    assert len(winners) == len(racers) or BUDGET - held < held / len(winners) + 16


def test_a_context_that_does_not_fit_is_destroyed_and_refused(exact, real_gpu, really_held):
    context = int(really_held(exact.start(LD_PRELOAD=None)))
    small = share(real_gpu.uuid, real_gpu.uuid, real_gpu.memory_mib, real_gpu.memory_mib, context - 16)
    process = exact.process(shares=[small])
    with pytest.raises(RefusedError):
        process.start()
    with pytest.raises(KeyError):  # NVML no longer lists it
        really_held(process)


def nvidia_smi(job, real_gpu, *arguments, **settings):
    command = ["nvidia-smi", "--id", real_gpu.uuid, *arguments]
    return subprocess.check_output(command, env=job.env(**settings), text=True, timeout=60)


@pytest.mark.parametrize("known", ["by UUID", "by index"])
def test_under_view_cuda_and_nvidia_smi_agree_on_the_budget(viewed, real_gpu, really_held, known):
    if known == "by index":
        index = nvidia_smi(viewed, real_gpu, "--query-gpu=index", "--format=csv,noheader").strip()
        viewed.shares = [share(index, total=4)]
    process = viewed.start()
    process.allocate(1024)
    free, total = (size / MIB for size in process.cuMemGetInfo_v2(OUT, OUT))
    assert total == process.cuDeviceTotalMem_v2(OUT, 0) / MIB
    assert total == (BUDGET if known == "by UUID" else pytest.approx(real_gpu.memory_mib / 4, rel=0.05))
    query = "--query-gpu=memory.total,memory.used,memory.free", "--format=csv,noheader,nounits"
    shown = [int(mib) for mib in nvidia_smi(viewed, real_gpu, *query).split(",")]
    assert shown == pytest.approx([total, really_held(process), free], abs=2)
    assert re.search(rf"/ +{shown[0]}MiB", nvidia_smi(viewed, real_gpu))


def test_without_view_nvidia_smi_shows_the_true_card(exact, real_gpu):
    shown = nvidia_smi(exact, real_gpu, "--query-gpu=memory.total", "--format=csv,noheader,nounits")
    assert int(shown) == real_gpu.memory_mib


@contextlib.contextmanager
def holding(command, env):
    """Gives a program that has filled its budget, and the MiB that it got."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as program:
        lines = (line for line in program.stdout if line.strip().isdigit())
        yield program, int(next(lines, -1))
    assert program.returncode == 0


@pytest.fixture(scope="module", params=["-cudart=static", "-cudart=shared", "--default-stream=per-thread"])
def runtime_program(request, tmp_path_factory, real_gpu):
    if not (nvcc := shutil.which("nvcc")):
        pytest.skip("nvcc is not installed")
    program, libraries = tmp_path_factory.mktemp("nvcc") / "runtime", os.path.realpath(f"{nvcc}/../../lib64")
    options = [request.param, "-arch=native", f"-Xlinker=-rpath={libraries}"]
    subprocess.run([nvcc, *options, PROGRAMS / "runtime.cu", "-o", program], check=True)
    return program


def test_programs_on_nvidias_runtime_are_held_and_compute_right(job, really_held, runtime_program):
    got = {}
    for way in ("plain", "async", "reset", "graph"):
        with holding([runtime_program, way], job.env()) as (program, got[way]):
            print(way, got[way], really_held(program))
            assert really_held(program) <= ROOM + LARGEST_CONTEXT
    assert got == {"plain": ROOM, "async": ROOM, "reset": ROOM, "graph": ROOM - 256}


def test_under_view_nvidias_runtime_reports_the_budget_as_the_total(viewed, runtime_program):
    """The two are totalGlobalMem and cudaMemGetInfo's total."""
    totals = subprocess.check_output([runtime_program, "totals"], env=viewed.env(), text=True)
    assert totals.split() == [str(BUDGET * MIB)] * 2


def test_with_nvml_programs_on_nvidias_runtime_stay_within_the_budget(exact, really_held, runtime_program):
    for way in ("plain", "async", "reset", "graph"):
        with holding([runtime_program, way], exact.env()) as (program, got):
            print(way, got, really_held(program))
            assert BUDGET - 256 - 32 < really_held(program) <= BUDGET


def framework(name, *arguments):
    if not importlib.util.find_spec({"nccl": "torch"}.get(name, name)):
        pytest.skip(f"{name} is not installed for {sys.executable}")
    return [sys.executable, PROGRAMS / "framework.py", name, *arguments]


ON_DEMAND = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


@pytest.mark.parametrize(
    ("name", "variables"),
    [
        ("torch", {}),
        ("torch", {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}),
        ("torch", {"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}),
        ("nccl", {"NCCL_SOCKET_IFNAME": "lo"}),
        ("jax", {}),
        ("jax", ON_DEMAND),
        ("jax", {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}),
        ("jax", {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async", **ON_DEMAND}),
        ("cupy", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else ",".join(value.values()),
)
@pytest.mark.parametrize("view", [False, True], ids=["true totals", "view"])
def test_a_framework_with_no_cap_of_its_own_is_held_and_computes_right(
    exact, really_held, name, variables, view
):
    exact.view = view
    with holding(framework(name), exact.env(**variables)) as (program, got):
        print(f"got {got} MiB, and holds {really_held(program)}")
        assert BUDGET - LARGEST_CONTEXT - 512 <= got <= really_held(program) <= BUDGET


def test_without_the_library_nothing_is_held(exact):
    with holding(framework("torch", "5120"), exact.env(LD_PRELOAD=None)) as (_, got):
        assert got == 5120


def test_three_frameworks_share_one_budget(exact, really_held):
    env = exact.env(**ON_DEMAND)
    with (
        holding(framework("jax", "256"), env) as (jax, by_jax),
        holding(framework("cupy", "512"), env) as (cupy, by_cupy),
        holding(framework("torch"), env) as (torch, by_torch),
    ):
        print(f"got {by_jax}, {by_cupy} and {by_torch} MiB, and hold {really_held(jax, cupy, torch)}")
        assert (by_jax, by_cupy) == (256, 512)
        assert by_torch >= 256
        assert really_held(jax, cupy, torch) <= BUDGET
