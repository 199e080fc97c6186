"""The library builds with other compilers and against an old glibc, and needs no more for it."""

import subprocess
from pathlib import Path

import pytest

from tests.guard.job import ROOM
from tests.guard.test_binary import FEDORAS, needs
from tests.guard.toolchain import GUARD, Toolchain
from tests.robustness.guard_toolchains import toolchains


def test_built_against_glibc_2_17_it_holds_a_program_of_this_machine(job):
    library = Toolchain(cc=toolchains.old_cc()[:-1]).library()
    assert needs(library) == (["libc.so.6"], (2, 17))
    assert job.start(LD_PRELOAD=library).fill() == ROOM


def test_the_aarch64_build_needs_only_glibc_2_17():
    assert needs(toolchains.named("aarch64").library()) == (["libc.so.6"], (2, 17))


@pytest.mark.parametrize(
    ("toolchain", "loader"), [("glibc-2.17", "ld-2.17.so"), ("musl", "musl")], indirect=["toolchain"]
)
def test_this_machines_build_holds_a_program_with_another_c_library(job, loader):
    """https://github.com/Project-HAMi/HAMi/issues/2265: it fails with musl or another glibc."""
    process = job.start()
    maps = Path(f"/proc/{process.process.pid}/maps").read_text()
    assert (loader in maps, "-linux-gnu/libc.so.6" in maps) == (True, False)
    assert process.fill() == ROOM


@pytest.mark.parametrize("toolchain", ["glibc-2.17", "musl"], indirect=True)
def test_so_does_a_build_with_fedoras_flags(job, tmp_path):
    subprocess.run(["make", "-s", "-C", GUARD, f"OUT={tmp_path}", *FEDORAS], check=True)
    assert job.start(LD_PRELOAD=tmp_path / "libshardguard.so").fill() == ROOM
