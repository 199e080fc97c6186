"""The driver layer on a real GPU, against NVML's figure for each process."""

import contextlib
import os
import re
import subprocess

import pytest

from tests.guard import ways
from tests.guard.job import CHANNELS, Job, share
from tests.guard.probe import MIB, OUT, ROUTES, SUCCESS, RefusedError
from tests.guard.toolchain import PROGRAMS
from tests.guard.ways import shape
from tests.hardware import machine

BUDGET = 4096
ROOM = BUDGET - CHANNELS  # by NVML's figure, for one process
# What a context, its libraries' code and its threads' stacks may really take.
LARGEST_CONTEXT = 1024


@pytest.fixture
def job(tmp_path, real_gpu):
    shares = [share(real_gpu.uuid, real_gpu.uuid, real_gpu.memory_mib, real_gpu.memory_mib, BUDGET)]
    job = Job(tmp_path, machine.TOOLCHAIN, shares, 512, {**os.environ, "CUDA_VISIBLE_DEVICES": real_gpu.uuid})
    yield job
    job.end()


@pytest.fixture
def viewed(job):
    job.view = True
    return job


@pytest.fixture
def really_held(real_gpu):
    """Gives the MiB that these processes hold."""

    def measure(*processes):
        held = machine.held_by_process(real_gpu)
        return sum(held[getattr(process, "process", process).pid] for process in processes)

    return measure


@pytest.fixture
def assert_exact(job, really_held):
    def check(*processes):
        assert job.held_mib() == really_held(*processes) + CHANNELS * len(processes) <= BUDGET

    return check


@pytest.mark.parametrize("route", ROUTES)
def test_each_way_to_allocate_stops_at_the_budget_and_gives_it_back(job, really_held, assert_exact, route):
    process = job.start(route=route)
    context = really_held(process)
    print(f"a bare context takes {context} MiB")
    for way in ways.WAYS:
        frees = []
        got = process.fill(256, lambda mib, way=way, frees=frees: frees.append(way(process, mib)))
        print(way.__name__, got, really_held(process))
        assert ROOM - 256 - 32 < context + got <= ROOM, way.__name__
        if way is not ways.managed:  # which NVML misses
            assert_exact(process)
        for free in frees:
            free()
        assert job.held_mib() == pytest.approx(context + CHANNELS, abs=8), way.__name__


SHAPES = [shape(3001, 1501), shape(1, 32768), shape(130, 130, 130), shape(600, 600, 9, flags=0x01)]


def test_the_count_is_nvmls_figure_whatever_the_size_and_shape(job, assert_exact):
    process = job.start()
    cases = [(50, process.cuMemAlloc_v2, size) for size in (300_000, MIB, MIB + 1, 3 * MIB, 20 * MIB + 1)]
    cases += [(12, process.cuArray3DCreate_v2, form) for form in SHAPES]
    cases += [
        (100, process.cuMemAllocAsync, MIB + 1, 0),
        (12, process.cuMipmappedArrayCreate, shape(2048, 2048), 12),
    ]
    for count, allocate, *arguments in cases:
        for _ in range(count):
            allocate(OUT, *arguments)
        assert_exact(process)


@pytest.mark.parametrize("way", [ways.stack_limit, ways.graph_node, ways.captured])
def test_memory_that_is_no_plain_allocation_is_refused_past_the_budget(job, assert_exact, way):
    process = job.start()
    with pytest.raises(RefusedError):
        way(process, 60_000)
    assert_exact(process)


def test_a_pool_that_keeps_everything_gives_it_up_for_another_allocation(job):
    process = job.start()
    ways.keep_everything(process, process.cuDeviceGetDefaultMemPool(OUT, 0))
    ways.stream_ordered(process, 2560)()
    process.allocate(2560)
    assert process.messages == []


def test_contexts_give_back_their_own_memory_and_no_other(job, assert_exact):
    process = job.start()
    created = process.cuCtxCreate_v2(OUT, 0, 0)
    ways.virtual(process, 256), ways.stream_ordered(process, 256), ways.managed(process, 512)
    process.cuCtxSynchronize()
    process.cuCtxDestroy_v2(created)
    assert_exact(process)
    ways.array_3d(process, 512), ways.managed(process, 512)
    process.cuDevicePrimaryCtxReset_v2(0)
    assert_exact(process.start())


def test_threads_that_churn_end_at_the_starting_balance(job, assert_exact):
    """Driver 580 itself crashes in a loop that destroys pools with allocations outstanding, so none does."""
    process = job.start()
    before = job.held_mib()
    assert process.run("churn", process.context, 4, 300, 300 * MIB, 1, 1) % 2**32 == 0
    process.cuCtxSynchronize()
    assert_exact(process)
    assert job.held_mib() == pytest.approx(before, abs=8)


def test_processes_share_one_budget_and_a_killed_one_leaves_its_part(job, really_held, assert_exact):
    first, second, third = (job.start() for _ in range(3))
    first.allocate(1024)
    second.fill(256), second.fill(2)
    assert (third.fill(2), job.held_mib()) == (0, BUDGET)
    assert_exact(first, second, third)
    with pytest.raises(RefusedError):
        job.start()
    freed = really_held(first) + CHANNELS
    first.kill()
    assert third.fill(256) + third.fill(2) == freed


def test_racing_contexts_end_within_the_budget(job, really_held):
    racers = [job.process() for _ in range(12)]
    for racer in racers:
        racer.cuInit(0), racer.address("cuDevicePrimaryCtxRetain")
    for racer in racers:
        racer.send(racer.address("cuDevicePrimaryCtxRetain"), OUT, 0)
    winners = [racer for racer in racers if racer.receive()[0] % 2**32 == SUCCESS]
    print(f"{len(winners)} contexts hold {really_held(*winners)} MiB")
    assert 0 < really_held(*winners) <= job.held_mib() <= BUDGET


def test_a_context_that_does_not_fit_is_refused(job, real_gpu, really_held):
    context = int(really_held(job.start(LD_PRELOAD=None)))
    small = share(real_gpu.uuid, real_gpu.uuid, real_gpu.memory_mib, real_gpu.memory_mib, context - 16)
    with pytest.raises(RefusedError):
        job.start(shares=[small])


@pytest.mark.parametrize("managed", [0, 1], ids=["plain", "managed"])
def test_a_library_and_a_driver_that_are_opened_with_deep_binding_are_held(viewed, managed):
    process, deep = viewed.process(), os.RTLD_NOW | os.RTLD_DEEPBIND
    library = process.dlopen(machine.TOOLCHAIN.shared("libuser.so", "cuda_library.c"), deep)
    assert process.call(process.dlsym(library, "start"), deep)[0] <= BUDGET
    assert BUDGET - LARGEST_CONTEXT < process.call(process.dlsym(library, "fill"), managed)[0] < BUDGET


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
    assert shown == pytest.approx([total, really_held(process) + CHANNELS, free], abs=2)
    assert re.search(rf"/ +{shown[0]}MiB", nvidia_smi(viewed, real_gpu))


def test_without_view_nvidia_smi_shows_the_true_card(job, real_gpu):
    shown = nvidia_smi(job, real_gpu, "--query-gpu=memory.total", "--format=csv,noheader,nounits")
    assert int(shown) == real_gpu.memory_mib


@contextlib.contextmanager
def holding(command, env):
    """Gives a program that has filled its budget, and the MiB that it got."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as program:
        lines = (line for line in program.stdout if line.strip().isdigit())
        yield program, int(next(lines, -1))
    assert program.returncode == 0


@pytest.fixture(params=["-cudart=static", "-cudart=shared", "--default-stream=per-thread"])
def runtime_program(request, tmp_path, kernels):
    return machine.nvcc(PROGRAMS / "runtime.cu", tmp_path / "runtime", request.param)


def test_under_view_nvidias_runtime_reports_the_budget_as_the_total(viewed, runtime_program):
    """The two are totalGlobalMem and cudaMemGetInfo's total."""
    totals = subprocess.check_output([runtime_program, "totals"], env=viewed.env(), text=True)
    assert totals.split() == [str(BUDGET * MIB)] * 2


def test_programs_on_nvidias_runtime_are_held_and_compute_right(job, really_held, runtime_program):
    for way in ("plain", "async", "reset", "graph"):
        with holding([runtime_program, way], job.env()) as (program, got):
            print(way, got, really_held(program))
            assert BUDGET - 256 - 32 < really_held(program) <= BUDGET


def framework(name, *arguments):
    machine.need({"nccl": "torch"}.get(name, name))
    return [machine.PYTHON, PROGRAMS / "framework.py", name, *arguments]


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
    kernels, job, really_held, name, variables, view
):
    job.view = view
    with holding(framework(name), job.env(**variables)) as (program, got):
        print(f"got {got} MiB, and holds {really_held(program)}")
        assert BUDGET - LARGEST_CONTEXT - 512 <= got <= really_held(program) <= BUDGET


def test_without_the_library_nothing_is_held(kernels, job):
    with holding(framework("torch", "5120"), job.env(LD_PRELOAD=None)) as (_, got):
        assert got == 5120


def test_three_frameworks_share_one_budget(kernels, job, really_held):
    machine.need("jax", "cupy", "torch")
    env = job.env(**ON_DEMAND)
    with (
        holding(framework("jax", "256"), env) as (jax, by_jax),
        holding(framework("cupy", "512"), env) as (cupy, by_cupy),
        holding(framework("torch"), env) as (torch, by_torch),
    ):
        print(f"got {by_jax}, {by_cupy} and {by_torch} MiB, and hold {really_held(jax, cupy, torch)}")
        assert (by_jax, by_cupy) == (256, 512)
        assert by_torch >= 256
        assert really_held(jax, cupy, torch) <= BUDGET
