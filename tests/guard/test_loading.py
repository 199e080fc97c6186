"""The library among other libraries: it is reached in every way, and changes nothing else."""

import os
import re
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tests.guard import ways
from tests.guard.job import ROOM
from tests.guard.probe import MIB, OUT, ROUTES, RTLD_DEFAULT, RTLD_NEXT
from tests.guard.toolchain import HOOKS, NATIVE


def preloaded(job, *others, first=True):
    libraries = [job.toolchain.library(), *others] if first else [*others, job.toolchain.library()]
    return ":".join(map(str, libraries))


@pytest.fixture
def neighbours(toolchain):
    return [toolchain.shared(f"libneighbour{n}.so", "neighbour.c", f"-DNUMBER={n}") for n in (1, 2)]


def ask(process, library, handle, name):
    return process.call(process.dlsym(process.dlopen(library), "ask"), handle, name)[0] % 2**32


@pytest.mark.parametrize("route", ROUTES[1:])
def test_every_hook_is_handed_out_by_its_own_name_and_revision(job, route):
    process = job.process(route)
    found = [process.address(hook.symbol) for hook in HOOKS]
    assert found == [process.dlsym(process.driver, hook.symbol) for hook in HOOKS]
    assert not set(found) & {process.unguarded(hook.symbol) for hook in HOOKS}
    assert len(set(found)) == len(HOOKS)


@pytest.mark.parametrize("name", ["cuLaunchKernel", "cuLaunchKernelEx", "cuGraphLaunch", "cuGetExportTable"])
def test_a_launch_goes_straight_to_the_driver(job, name):
    process = job.process("linked")
    found = process.dlsym(RTLD_DEFAULT, name), process.dlsym(process.driver, name)
    assert {*found, process.proc_address(name, 12000)[1]} == {process.unguarded(name)}


@pytest.mark.parametrize(
    ("name", "version", "answer"),
    [
        ("", 12000, (0, 0, 1)),
        ("cuNothing", 12000, (0, 0, 1)),
        ("cuMemAlloc", 99000, (1, 7, 7)),
        (0, 0, (1, 7, 7)),
    ],
)
def test_a_lookup_that_fails_fails_as_the_driver_says(job, name, version, answer):
    process = job.process()
    ask = process.address("cuGetProcAddress_v2")
    result, *_, address, status = process.call(ask, name, b"\7" + bytes(7), version, 0, b"\7" + bytes(3))
    assert (result % 2**32, address[0], status[0]) == answer


@pytest.mark.parametrize("plan", [None, ""])
@pytest.mark.parametrize("route", ROUTES)
def test_without_a_plan_the_library_does_nothing(job, route, plan):
    process = job.start(route=route, SHARDGUARD_PLAN=plan)
    assert process.fill(128) == 4096 - 128
    assert process.dlsym(process.driver, "cuMemFree_v2") == process.unguarded("cuMemFree_v2")
    assert (process.messages, job.ledger.stat().st_size) == ([], 0)


def test_a_program_that_never_uses_cuda_loads_no_driver_and_opens_no_ledger(job):
    process = job.process()
    assert process.run("getpid") == process.process.pid
    for name in ("cuInit", "cuMemAlloc_v2", "cuGetProcAddress_v2"):
        for handle in (RTLD_DEFAULT, process.run("dlopen", 0, os.RTLD_NOW)):
            assert process.dlsym(handle, name) == 0
            assert name in process.dlerror()
    maps = Path(f"/proc/{process.process.pid}/maps").read_text()
    assert ("libshardguard" in maps, "libcuda" in maps, job.ledger.stat().st_size) == (True, False, 0)


def test_dlerror_is_about_the_programs_own_lookup(job, neighbours):
    process = job.process()
    library = process.dlopen(neighbours[0])
    assert process.dlsym(library, "cuCtxDetach") and process.dlerror() is None
    assert process.dlsym(process.driver, "cuMemAlloc_v2") and process.dlerror() is None
    assert process.dlsym(library, "cuMemAlloc_v2") == 0
    assert "cuMemAlloc_v2" in process.dlerror()


def test_a_child_that_is_forked_during_another_threads_lookups_can_load_a_library(job):
    program = NATIVE.compile("fork_in_lookups", ["fork_in_lookups.c"])
    assert subprocess.run([program], env=job.env(LD_PRELOAD=NATIVE.library())).returncode == 0


def test_rtld_next_starts_after_its_caller_every_time(job, neighbours):
    """
    https://github.com/Project-HAMi/HAMi/issues/2903: RTLD_NEXT gives a library its own symbol.
    https://github.com/Project-HAMi/HAMi-core/pull/279: a second RTLD_NEXT gives NULL.
    """
    process = job.process(LD_PRELOAD=preloaded(job, *neighbours))
    for name in ("which", "cuCtxDetach") * 2:
        assert [ask(process, library, RTLD_NEXT, name) for library in neighbours] == [2, 0]


def test_rtld_default_sees_what_a_local_library_sees(job, neighbours):
    process, expected = job.process(), [0, 0] if job.toolchain.name == "musl" else [1, 2]
    assert [ask(process, library, RTLD_DEFAULT, "which") for library in neighbours] == expected
    assert process.dlsym(RTLD_DEFAULT, "which") == 0


@pytest.mark.parametrize("name", ["cudnnCreate", "curl_x", "cuMemAlloc_v2_and_more", "cuCtxDetach"])
def test_another_librarys_function_is_never_replaced(job, neighbours, name):
    """https://github.com/Project-HAMi/HAMi-core/pull/215: cudnnCreate is taken for a driver call."""
    process = job.start()
    assert ask(process, neighbours[0], process.dlopen(neighbours[1]), name) == 2


@pytest.mark.parametrize("how", ["by its path", "by its link", "globally"])
def test_the_driver_is_guarded_however_it_was_loaded(job, gpus, how):
    if (job.toolchain.name, how) == ("musl", "by its path"):
        pytest.skip("musl ignores sonames, and NVIDIA's driver does not run on it")
    process = job.process("dlsym", LD_LIBRARY_PATH=None if how == "by its path" else gpus.folder)
    name = {"by its path": gpus.folder / "libcuda.so.1", "by its link": "libcuda.so"}.get(how, "libcuda.so.1")
    handle = process.dlopen(name, os.RTLD_LAZY | (os.RTLD_GLOBAL if how == "globally" else 0))
    process.use_driver(process.run("dlopen", 0, os.RTLD_NOW) if how == "globally" else handle)
    ways.managed(process.start(), 128)
    assert process.fill() == ROOM - 128


@pytest.mark.parametrize("managed", [False, True], ids=["plain", "managed"])
@pytest.mark.parametrize("how", ["the library", "the driver", "both", "a library linked with the driver"])
@pytest.mark.parametrize("binding", [os.RTLD_NOW, os.RTLD_LAZY], ids=["now", "lazy"])
def test_what_is_opened_with_deep_binding_sees_the_budget_and_is_held(job, toolchain, how, managed, binding):
    """As Julia opens everything."""
    if toolchain.name in ("address", "thread"):
        pytest.skip("the sanitizers refuse RTLD_DEEPBIND")
    job.view, linked, deep = True, "linked" in how, binding | os.RTLD_DEEPBIND
    path = toolchain.shared("libuser.so", "cuda_library.c", *["-DLINKED"] * linked, with_driver=linked)
    process = job.process()
    library = process.dlopen(path, binding if how == "the driver" else deep)
    total = process.call(process.dlsym(library, "start"), binding if how == "the library" else deep)[0]
    assert (total, process.call(process.dlsym(library, "fill"), int(managed))[0]) == (1024, ROOM)


def test_a_library_that_wraps_ioctl_still_sees_each_request_once_after_deep_binding(job, toolchain):
    if toolchain.name in ("address", "thread"):
        pytest.skip("the sanitizers refuse RTLD_DEEPBIND")
    process = job.process(LD_PRELOAD=preloaded(job, toolchain.shared("libioctl_tracer.so", "ioctl_tracer.c")))
    process.dlopen(toolchain.shared("libstub.so", "stub.c"), os.RTLD_NOW | os.RTLD_DEEPBIND)
    assert process.start().fill(128) == ROOM
    assert job.forget(process).count(str(128 * MIB)) == 7


@pytest.mark.parametrize("earlier", ["libcuda.so.1", "libnvidia-ml.so.1", "a library that wraps dlsym"])
@pytest.mark.parametrize("route", ["linked", "dlsym"])
def test_a_library_that_is_preloaded_before_this_one_frees_nothing(job, toolchain, earlier, route):
    if "dlsym" in earlier and toolchain.name in ("musl", "address", "thread"):
        pytest.skip("this tracer needs a dlvsym that works from the first moment")
    earlier = toolchain.shared("libtracer.so", "tracer.c") if "dlsym" in earlier else earlier
    job.view = True
    process = job.start(route=route, LD_PRELOAD=preloaded(job, earlier, first=False))
    ways.managed(process, 128)
    assert (process.fill(), process.cuDeviceTotalMem_v2(OUT, 0)) == (ROOM - 128, 1024 * MIB)


def test_a_library_that_is_linked_with_the_driver_and_loaded_after_cuda_has_started_is_held(job, toolchain):
    process = job.start()
    library = process.dlopen(toolchain.shared("libuser.so", "cuda_library.c", "-DLINKED", with_driver=True))
    assert process.call(process.dlsym(library, "fill"), 1)[0] == ROOM


def test_no_page_is_left_writable_that_was_not(job):
    def protections(**settings):
        process = job.start(route="linked", **settings)
        lines = map(str.split, Path(f"/proc/{process.process.pid}/maps").read_text().splitlines())
        pages = Counter()
        for addresses, mode, *_, name in lines:
            start, end = (int(address, 16) for address in addresses.split("-"))
            pages[name, mode] += (end - start) * (name.startswith("/") and name.endswith(("probe", ".so.1")))
        return +pages

    assert protections() == protections(SHARDGUARD_PLAN=None) != {}


@pytest.mark.parametrize("first", [True, False], ids=["after ours", "before ours"])
@pytest.mark.parametrize("handle", ["RTLD_NEXT", 'dlopen("libcuda.so.1",RTLD_NOW)'], ids=["next", "handle"])
def test_a_users_preloaded_tracer_sees_each_call_and_it_is_charged_once(job, toolchain, handle, first):
    tracer = toolchain.shared("libtracer.so", "tracer.c", f"-DHANDLE={handle}")
    process = job.start(route="linked", LD_PRELOAD=preloaded(job, tracer, first=first))
    assert process.fill(128, lambda mib: ways.managed(process, mib)) == ROOM
    assert process.run("traced_calls") % 2**32 == 8


def test_a_users_preloaded_dlsym_still_sees_lookups(job, toolchain):
    if toolchain.name in ("musl", "address", "thread"):
        pytest.skip("this tracer needs a dlvsym that works from the first moment")
    process = job.process(LD_PRELOAD=preloaded(job, toolchain.shared("libtracer.so", "tracer.c")))
    count = process.dlsym(RTLD_DEFAULT, "traced_calls")
    before = process.call(count)[0] % 2**32
    process.dlsym(RTLD_DEFAULT, "getpid")
    assert process.call(count)[0] % 2**32 == before + 1
    assert process.start().fill() == ROOM


def test_a_librarys_own_stub_still_leads_to_the_driver(job, toolchain):
    process = job.process()
    through_stub = process.dlsym(process.dlopen(toolchain.shared("libstub.so", "stub.c")), "through_stub")
    assert process.call(through_stub, "cuMemFree")[0] == process.address("cuMemFree_v2")


@pytest.fixture
def two_layers(gpus, toolchain):
    outer = toolchain.shared("libcuda.so.1", "outer_driver.c")
    return {"LD_LIBRARY_PATH": outer.parent, "INNER_DRIVER": gpus.folder / "libcuda.so.1"}


@pytest.mark.parametrize("route", ROUTES)
def test_a_driver_in_two_layers_that_uses_dlsym_as_it_loads_is_charged_once(job, gpus, two_layers, route):
    """
    https://github.com/Project-HAMi/HAMi-core/pull/326: recursion in WSL's driver.
    https://github.com/Project-HAMi/HAMi-core/issues/52: a hang on dlsym in the driver's constructor.
    """
    process = job.start(route=route, **two_layers)
    ways.managed(process, 128)
    assert (process.fill(128), gpus.used()) == (ROOM - 128, 1024 * MIB)


def test_a_revision_that_is_yet_to_come_is_left_alone_with_one_warning(job, two_layers):
    process = job.process(**two_layers)
    found = {process.proc_address("cuMemAllocManaged", 99000)[1] for _ in range(2)}
    assert found == {process.dlsym(process.driver, "future_allocation")}
    assert len(process.messages) == 1
    assert "does not know cuMemAllocManaged of CUDA 99.0" in process.messages[0]


def test_signals_umask_files_and_threads_are_as_without_the_library(job):
    """https://github.com/Project-HAMi/HAMi-core/pull/160: signal handlers are replaced."""

    def state(**settings):
        process = job.start(options={"umask": 0o027}, **settings)
        process.fill(256)
        folder = Path(f"/proc/{process.process.pid}")
        lines = re.findall(r"^(?:Umask|Threads|Sig[BIC]\w+|S..Pnd):.*", (folder / "status").read_text(), re.M)
        found = lines, sorted(os.listdir(folder / "fd"))
        job.forget(process)
        return found

    guarded = state()
    assert guarded == state(LD_PRELOAD=None)
    assert len(guarded[0]) == 7


def test_a_refusal_with_a_broken_pipe_for_standard_error_kills_nothing(job):
    reading, writing = os.pipe()
    process = job.start(options={"stderr": writing})
    os.close(reading), os.close(writing)
    assert process.fill() == ROOM
    process.send(process.dlsym(RTLD_DEFAULT, "write"), 2, OUT, 1)
    assert process.process.wait() == -signal.SIGPIPE, "the program's own write must still raise it"
