"""The library builds with other compilers and against an old glibc, and needs no more for it."""

from tests.guard.job import ROOM
from tests.guard.test_binary import needs
from tests.guard.toolchain import Toolchain
from tests.guard_toolchains import toolchains


def test_built_against_glibc_2_17_it_holds_a_program_of_this_machine(job):
    library = Toolchain(cc=toolchains.old_cc()[:-1]).library()
    assert needs(library) == (["libc.so.6"], (2, 17))
    assert job.start(LD_PRELOAD=library).fill() == ROOM


def test_the_aarch64_build_needs_only_glibc_2_17():
    assert needs(toolchains.named("aarch64").library()) == (["libc.so.6"], (2, 17))


def test_the_old_programs_really_run_on_glibc_2_17(job):
    job.toolchain = toolchains.named("glibc-2.17")
    process = job.process()
    assert process.call(process.dlsym(0, "confstr"), 2, bytes(11), 11)[1] == b"glibc 2.17\0"
