"""The library hands the layers to each new program, which sees the user's own variables."""

import errno
import os
import resource
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from shardguard import record
from shardguard.layers.apply import apply_layers
from shardguard.layers.files import Files
from shardguard.plan import LEDGER, MIB, RESERVE, VARIABLE, Plan
from shardguard.settings import Settings
from tests.helpers.clusters import CHECKOUT

HOOK = f"{CHECKOUT}/shardguard/hook/site"
WAYS = (
    "execve execv execvp execvpe execl execlp execle fexecve execveat vfork posix_spawn posix_spawnp".split()
)
WAYS += ["system", "popen"]
TORCH, JAX, FRACTION = "PYTORCH_ALLOC_CONF", "XLA_PYTHON_CLIENT_MEM_FRACTION", "per_process_memory_fraction"
USER = os.getuid() or "nobody"
SHOWN = 7  # shower.c's status


class Launcher:
    """The first process of a task that has one of 4 shards of 16 GiB, divided between two."""

    def __init__(self, toolchain):
        self.toolchain, self.library = toolchain, str(toolchain.library())
        self.starter, self.shower = (toolchain.compile(name, [f"{name}.c"]) for name in ("starter", "shower"))
        self.env = self.task()

    def task(self, memory_mib=16384, procs=2, layers="env,python,driver,view", **users):
        plan = Plan.of_shards(memory_mib * MIB, 4, 1, 512 * MIB, procs)
        plan = plan.changed(view=True, reserve=RESERVE) if "view" in layers else plan
        files = Files(f"{CHECKOUT}/shardguard", self.library, "/run/n/jobs/1/ledger")
        apply_layers(users, plan, Settings([f"layers={layers}"]).layers, files)
        return users

    def run(self, argv, env=None, **options):
        env = {**dict(self.toolchain.env), **(env or self.env)}
        result = subprocess.run([*self.toolchain.wrapper, *argv], env=env, capture_output=True, **options)
        found = SimpleNamespace(
            seen={}, given={}, asked={}, status=result.returncode, said=result.stderr.decode()
        )
        for line in result.stdout.decode().split("\0")[:-1]:
            kind, _, variable = line.partition(" ")
            getattr(found, kind).update([variable.partition("=")[::2]])
        return found

    def start(self, way, variables=None, asked="PYTHONPATH", program=None, **options):
        variables = {
            "PATH": f"/nowhere:{self.shower.parent}",
            **dict(self.toolchain.env),
            **(variables or {}),
        }
        words = [f"{name}={value}" for name, value in variables.items()]
        return self.run([self.starter, way, *words, "--", program or self.shower, asked], **options)

    def is_held(self, child):
        first = [child.given.get(name, "").split(":")[0].rstrip("/") for name in ("LD_PRELOAD", "PYTHONPATH")]
        job = [child.seen.get(name) == self.env[name] for name in (VARIABLE, LEDGER)]
        return child.status == SHOWN and first == [self.library, HOOK] and all(job)


@pytest.fixture
def launcher(toolchain):
    if toolchain.emulator:
        pytest.skip("qemu-user cannot execute another program of its guest's")
    return Launcher(toolchain)


def paths(variables):
    return {name: variables[name] for name in ("LD_PRELOAD", "PYTHONPATH") if name in variables}


def skip_foreign_shell(launcher, way):
    if way in ("system", "popen") and launcher.toolchain.name in ("address", "thread"):
        pytest.skip("the machine's shell cannot load a sanitized library")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "own", [{}, {"LD_PRELOAD": "", "PYTHONPATH": "it's:$HERE"}], ids=["cleared", "replaced"]
)
def test_each_way_to_start_a_program_carries_the_layers_unseen(launcher, way, own):
    skip_foreign_shell(launcher, way)
    child = launcher.start(way, own)
    assert launcher.is_held(child) and child.said == ""
    assert (paths(child.seen), child.asked.get("PYTHONPATH")) == (own, own.get("PYTHONPATH"))


@pytest.mark.parametrize("value", ["", ":", "/a", "/a:", ":/a", "/a::/b", "/a /b", " "])
def test_the_users_value_comes_back_byte_for_byte_from_the_plugin_and_from_the_library(launcher, value):
    own = {"PYTHONPATH": value, "LD_PRELOAD": value.replace("/a", "").replace("/b", "")}
    env = launcher.task(**own)
    by_library = launcher.start("execve", own)
    assert paths(by_library.given) == paths(env)
    assert paths(by_library.seen) == paths(launcher.run([launcher.shower, "X"], env).seen) == own
    del env[record.WROTE]
    record.undo(env)
    assert paths(env) == own


def test_an_entry_is_moved_to_the_front_and_never_repeated(launcher):
    own = {"LD_PRELOAD": f": {launcher.library}:{launcher.library}", "PYTHONPATH": f"/a:{HOOK}:/b:{HOOK}"}
    child = launcher.start("execve", own)
    assert paths(child.given) == {"LD_PRELOAD": f"{launcher.library}::", "PYTHONPATH": f"{HOOK}:/a:/b"}


def test_an_entry_of_an_installation_that_has_gone_gives_way(launcher):
    assert launcher.is_held(launcher.start("execve", {"LD_PRELOAD": "/opt/old/libshardguard.so"}))


def test_a_hook_that_a_static_launcher_has_dropped_comes_back(launcher):
    assert launcher.is_held(launcher.start("execve", env={**launcher.env, "PYTHONPATH": "src"}))


def test_the_first_variable_is_never_one_that_is_hidden_in_a_copy(native):
    child = native.run([native.starter, "execve", "PYTHONPATH=.", "A=1", "B=2", "--", native.shower, "X"])
    assert list(child.given)[:3] == ["A", "PYTHONPATH", "B"]


def test_ldd_lists_only_the_programs_own_libraries(native):
    listing = subprocess.check_output(["/bin/sh", "-c", "ldd /bin/true"], env=native.env, text=True)
    assert "libc.so" in listing and "shardguard" not in listing


def test_a_program_that_is_called_sg_and_is_not_setuid_gets_no_message(native, public_path):
    child = native.start("execve", program=shutil.copy(native.shower, public_path / "sg"), user=USER)
    assert (child.status, child.said) == (SHOWN, "")


@pytest.mark.parametrize("way", ["execvp", "execlp"])
def test_another_librarys_wrapper_of_execvp_still_gets_the_call(native, way):
    wrapper = native.toolchain.shared("libexecvp_wrapper.so", "execvp_wrapper.c")
    child = native.start(way, env={**native.env, "LD_PRELOAD": f"{native.library}:{wrapper}"})
    assert native.is_held(child) and child.said == "wrapped\n"


def test_a_fraction_that_a_shell_was_given_converted_is_not_converted_again(native):
    shown = Plan.decode(native.env[VARIABLE]).visible_fraction()
    child = native.start("execve", {"SHARDGUARD_FRACTION": shown})
    assert child.seen["SHARDGUARD_FRACTION"] == shown == "0.480600844"


def test_a_null_environment_is_an_empty_one(launcher):
    assert launcher.is_held(launcher.start("no-environment"))


def test_a_call_through_libcs_own_handle_carries_them_too(native):
    assert native.is_held(native.start("libc-handle"))


@pytest.mark.parametrize("way", [way for way in WAYS if way != "fexecve"])
def test_a_missing_program_gives_libcs_own_error(launcher, way):
    skip_foreign_shell(launcher, way)
    status = 127 if way in ("system", "popen") else 100 + errno.ENOENT
    if way.startswith("posix_spawn") and launcher.toolchain.name == "glibc-2.17":
        status = 127
    assert launcher.start(way, program="/nowhere/missing").status == status


LARGE = {"PYTHONPATH": "/" + "x" * 100_000, **{f"V{number}": "1" for number in range(3000)}}


@pytest.mark.parametrize("way", ["execve", "execvp", "vfork", "posix_spawn", "system"])
@pytest.mark.parametrize("own", [LARGE, {"PYTHONPATH": "/" + "x" * 7000}], ids=["large", "just on the stack"])
def test_a_thread_with_a_small_stack_starts_a_program_with_a_large_environment(launcher, way, own):
    skip_foreign_shell(launcher, way)
    child = launcher.start(f"small-stack-{way}", own)
    assert launcher.is_held(child) and child.seen["PYTHONPATH"] == own["PYTHONPATH"]


def test_the_children_of_vfork_leave_no_memory_behind(launcher):
    if launcher.toolchain.name in ("address", "thread"):
        pytest.skip("a sanitizer maps memory of its own")
    assert launcher.start("leaks", LARGE, program="/bin/true").status == 0


@pytest.mark.parametrize("way", ["execve", "posix_spawn", "system"])
def test_where_a_variable_has_no_room_for_the_hook_the_program_runs_without_it(launcher, way):
    skip_foreign_shell(launcher, way)
    longest = "x" * (128 * 1024 - len("PYTHONPATH=") - 1)
    child = launcher.start(way, {"PYTHONPATH": longest})
    assert (child.status, child.seen["PYTHONPATH"], child.given["LD_PRELOAD"]) == (
        SHOWN,
        longest,
        launcher.library,
    )
    assert child.said.count("\n") == 1 and "starts without the python layer" in child.said


FILL = """
import os, sys
def start(size):
    env = {f"V{n}": "x" * 1000 for n in range(size // 1000)}
    try:
        pid = os.posix_spawn("/bin/true", ["true"], {**env, "REST": "x" * (size % 1000)})
    except OSError as error:
        return error.errno
    return os.waitpid(pid, 0)[1]
low, high = 0, 1 << 20
while sys.argv[1:] == [] and high - low > 1:
    low, high = (low, (low + high) // 2) if start((low + high) // 2) else ((low + high) // 2, high)
print(*[start(int(size)) for size in sys.argv[1:]] or [low])
"""


@pytest.fixture
def native(launcher):
    if launcher.toolchain.name != "native":
        pytest.skip("it runs this machine's programs")
    return launcher


def python(env, *arguments, **options):
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True, **options)


def test_an_environment_that_the_kernel_only_just_takes_still_starts_and_a_larger_one_fails_in_silence(
    native,
):
    small = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_STACK, (1 << 20, 1 << 20))}
    most = int(python({}, "-c", FILL, **small).stdout)
    fits, too_large = (python(native.env, "-c", FILL, str(size), **small) for size in (most, most + 50))
    assert (
        fits.stdout == "0\n" and "without the python" in fits.stderr and "without the driver" in fits.stderr
    )
    assert (too_large.stdout, too_large.stderr) == (f"{errno.E2BIG}\n", "")


@pytest.mark.parametrize("own", [{VARIABLE: ""}, {record.WROTE: ""}, {record.WROTE: f"{VARIABLE}=x"}])
def test_an_environment_that_is_to_go_without_the_library_is_passed_on_as_it_is(launcher, own):
    child = launcher.start("execve", own)
    assert (
        child.status == SHOWN and {k: v for k, v in child.given.items() if "SHARDG" in k or "PRE" in k} == own
    )


def test_another_jobs_plan_gets_neither_this_jobs_ledger_nor_a_hook_that_its_record_lacks(launcher):
    other = launcher.task(procs=1, layers="env,driver")
    del other[LEDGER]
    child = launcher.start("execve", other)
    assert (child.seen[VARIABLE], paths(child.given)) == (other[VARIABLE], {"LD_PRELOAD": launcher.library})
    assert LEDGER not in child.seen


def test_a_ranks_own_plan_is_the_one_that_is_restored(launcher):
    own = {f"{VARIABLE}_3": launcher.task(procs=1)[VARIABLE], f"{LEDGER}_3": "/own"}
    child = launcher.start("execve", env={**launcher.env, **own})
    assert [child.seen[VARIABLE], child.seen[LEDGER]] == list(own.values())


def test_where_the_library_has_gone_as_in_a_container_the_loader_has_nothing_to_say(native, tmp_path):
    copy = shutil.copy(native.library, tmp_path)
    script = f"rm {copy}; exec {native.shower} X"
    child = native.run(["/bin/sh", "-c", script], {**native.env, "LD_PRELOAD": copy})
    assert (child.said, "LD_PRELOAD" in child.given) == ("", False)
    assert (child.seen[TORCH], child.seen["SHARDGUARD_FRACTION"]) == (f"{FRACTION}:0.09375", "0.09375")


def test_a_program_that_writes_its_title_over_its_environment_still_carries_them(native):
    script = f'$0 = "x" x 100000; %ENV = (); exec "{native.shower}", "X"'
    assert native.is_held(native.run([shutil.which("perl"), "-e", script]))


@pytest.mark.parametrize(
    ("name", "given", "shown"),
    [
        (TORCH, f"{FRACTION}:0.09375", f"{FRACTION}:0.480600844"),
        (TORCH, f"{FRACTION}:0.21875", f"{FRACTION}:1.000000000"),
        ("PYTORCH_CUDA_ALLOC_CONF", f"a:b,{FRACTION}: .125,c:d", f"a:b,{FRACTION}: 0.640801125,c:d"),
        (TORCH, f"{FRACTION}:0.5,{FRACTION}:0.125", f"{FRACTION}:0.5,{FRACTION}:0.640801125"),
        (TORCH, f"a:{'b' * 50000},{FRACTION}:0.125", f"a:{'b' * 50000},{FRACTION}:0.640801125"),
        ("JULIA_CUDA_HARD_MEMORY_LIMIT", "12.5%", "64.080112500%"),
        *((TORCH, text, text) for text in ("", "a:0.5", "0.5", f"{FRACTION}:", f"{FRACTION}:1.1")),
        *((TORCH, f"{FRACTION}:{text}", f"{FRACTION}:{text}") for text in ("1e-05", "0", "9" * 40)),
        ("JULIA_CUDA_HARD_MEMORY_LIMIT", "1", "1"),
    ],
    ids=lambda text: text[:40],
)
def test_getenv_gives_a_fraction_of_the_visible_card_and_the_variable_keeps_the_real_ones(
    launcher, name, given, shown
):
    child = launcher.start("execve", {name: given}, asked=name)
    assert (child.asked[name], child.seen[name]) == (shown, given)


@pytest.mark.parametrize(
    ("task", "shown"),
    [
        ({}, "0.480600844"),
        ({"procs": 1}, "1.000000000"),
        ({"memory_mib": 0}, "0.500000000"),
        ({"layers": "env,python,driver"}, "0.09375"),
    ],
)
def test_our_own_fraction_is_of_the_total_that_the_program_sees_however_deep_it_is(native, task, shown):
    nested = ["/bin/sh", "-c", f"/bin/bash -c '{native.shower} X'"]
    assert native.run(nested, native.task(**task)).seen["SHARDGUARD_FRACTION"] == shown


SEES = f"""
import os, sys
print(os.environ["{JAX}"], os.environ.get("PYTHONPATH"), any("shardguard/hook" in each for each in sys.path))
print(any("Tripwire" in repr(finder) for finder in sys.meta_path), flush=True)
os.system("echo ${JAX}")
"""


@pytest.mark.parametrize("options", ["-B", "-I", "-E", "-BS", "-W ignore -S", "-X S"])
def test_python_gets_the_hook_unseen_or_else_a_converted_fraction_that_it_does_not_pass_on(native, options):
    hooked = options in ("-B", "-X S")
    seen = "0.09375" if hooked else "0.480600844"
    result = python(native.env, *options.split(), "-c", SEES)
    assert result.stdout.split() == [seen, "None", "False", str(hooked), "0.09375"], result.stderr


@pytest.mark.parametrize(
    ("own", "preallocates", "shown"),
    [("0.45", "true", "0.45"), ("0.45", "false", "1.000000000"), ("0.125", "true", "0.640801125")],
)
def test_without_the_hook_only_a_preallocation_above_the_share_is_of_the_visible_card(
    native, own, preallocates, shown
):
    env = {**native.env, JAX: own, "XLA_PYTHON_CLIENT_PREALLOCATE": preallocates}
    assert python(env, "-I", "-c", SEES).stdout.split()[0] == shown


def test_a_plan_without_a_scale_has_its_fractions_of_the_visible_card_already(native):
    words = [word for word in native.env[VARIABLE].split() if not word.startswith(("scale=", "reserve="))]
    child = native.run([native.shower, TORCH], {**native.env, VARIABLE: " ".join(words)})
    assert (child.asked[TORCH], child.seen["SHARDGUARD_FRACTION"]) == (f"{FRACTION}:0.09375", "0.09375")


@pytest.mark.parametrize("before", [None, "", "/mine", "/mine:"])
@pytest.mark.parametrize(
    "value", ["$PYTHONPATH", "$PYTHONPATH:/x", "/x:$PYTHONPATH:/y", "${PYTHONPATH:+$PYTHONPATH:}/x"]
)
def test_pythons_search_path_is_what_it_would_have_been(native, before, value):
    own = {} if before is None else {"PYTHONPATH": before}
    script = ["/bin/sh", "-c", f'PYTHONPATH={value} "$0" -c "import sys; print(sys.path)"', sys.executable]
    assert subprocess.check_output(script, env=native.task(**own)) == subprocess.check_output(script, env=own)
