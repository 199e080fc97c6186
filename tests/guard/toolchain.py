"""Builds the driver layer and the programs that test it, for this machine or another."""

import re
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.helpers.simgpu import build

GUARD = Path(__file__).parents[2] / "guard"
PROGRAMS = Path(__file__).parent / "programs"
WARNINGS = ["-Wall", "-Wextra", "-Werror"]


class Function(NamedTuple):
    name: str
    symbol: str
    version: int
    handler: str  # "" for one that the library only calls

    @property
    def flags(self):
        """What asks cuGetProcAddress for this variant."""
        return 2 if self.symbol.endswith(("_ptsz", "_ptds")) else 0


FUNCTIONS = {
    name + suffix: Function(name, name + suffix, int(version), handler)
    for name, suffix, version, handler in re.findall(
        r"X\((cu\w+), (\w*), (\d+), (\w*)\)", (GUARD / "libcuda.h").read_text()
    )
}
WAITS = [function for function in FUNCTIONS.values() if function.handler == "awaits"]  # under compute=share
HOOKS = [function for function in FUNCTIONS.values() if function.handler and function not in WAITS]


def _sources(folder):
    return [path.read_bytes() for path in sorted(folder.iterdir()) if path.is_file()]


class Toolchain(NamedTuple):
    name: str = "native"
    cc: tuple = ("cc",)
    guard_cc: tuple = ()  # where the library is built by another compiler than the programs
    wrapper: tuple = ()
    emulator: tuple = ()
    env: tuple = ()
    probe_flags: tuple = ()

    def rounds(self, count):
        """Long loops run whole on the native build, and a tenth elsewhere."""
        return count if self == NATIVE else count // 10

    def library(self):
        """The path of libshardguard.so, built by its own Makefile."""
        cc = shlex.join(self.guard_cc or self.cc)

        def make(folder):
            subprocess.run(["make", "-s", "-C", GUARD, f"OUT={folder}", f"CC={cc}"], check=True)

        return build.cached("guard", (cc, _sources(GUARD)), make) / "libshardguard.so"

    def compile(self, output, sources, *options, with_driver=False):
        """The path of a program or library made of files in programs/."""
        driver = [build.driver_and_nvml(self.cc) / "libcuda.so.1"] if with_driver else []
        command = [
            *self.cc,
            "-std=gnu17",  # in C23 an empty list of parameters means none
            "-O1",
            "-g",
            *WARNINGS,
            "-D_GNU_SOURCE=",
            f"-iquote{GUARD}",
            *(PROGRAMS / name for name in sources),
        ]
        command += [*options, *driver, "-ldl", "-lpthread", "-o", output]
        inputs = (command, _sources(PROGRAMS), _sources(GUARD))
        make = lambda folder: subprocess.run(command, cwd=folder, check=True)  # noqa: E731
        return build.cached(output, inputs, make) / output

    def shared(self, output, source, *options, **linking):
        return self.compile(
            output, [source], "-shared", "-fPIC", f"-Wl,-soname,{output}", *options, **linking
        )

    def probe(self, linked=False):
        flags = [*self.probe_flags, *["-DLINKED"] * linked]
        return self.compile("probe", ["probe.c", "churn.c"], *flags, with_driver=linked)

    def launch(self, program, env):
        """The arguments and the environment that start a program. An emulator keeps the loader's apart."""
        env = {**dict(self.env), **env}
        if not self.emulator:
            return [*self.wrapper, program], env
        inside = [f"{name}={env.pop(name)}" for name in list(env) if name.startswith("LD_")]
        return [*self.emulator, *(word for setting in inside for word in ("-E", setting)), program], env


NATIVE = Toolchain()
