"""The library declares CUDA's API itself. These compare each declaration with NVIDIA's headers."""

import re
import subprocess

import pytest

from shardguard.check import worker
from tests.guard.toolchain import GUARD, HOOKS, WAITS
from tests.robustness.guard_toolchains import packages

OWN = (GUARD / "libcuda.h").read_text()


def run_c(tmp_path, source, *options):
    command = [
        "cc",
        "-Wall",
        "-Werror",
        "-D_GNU_SOURCE",
        f"-iquote{GUARD}",
        *options,
        "-xc",
        "-",
        "-o",
        tmp_path / "program",
    ]
    built = subprocess.run(command, input=source, text=True, capture_output=True)
    assert built.returncode == 0, built.stderr
    return subprocess.check_output([tmp_path / "program"], text=True).splitlines()


def test_constants_and_layouts_are_those_of_cuda_h(tmp_path):
    facts = [*re.findall(r"\b((?:CU|CUDA)_\w+) =", OWN), "sizeof(CUresult)", "sizeof(CUmemLocation)"]
    facts += [f"offsetof(CUmemLocation, {field})" for field in ("type", "id")]
    facts += [f"offsetof(CUmemPoolProps, {field})" for field in ("allocType", "location")]
    lines = "".join(f'printf("{fact} %lld\\n", (long long)({fact}));\n' for fact in facts)
    main = f"#include <stddef.h>\n#include <stdio.h>\nint main(void) {{ {lines} }}"
    ours = run_c(tmp_path, f'#include "libcuda.h"\n{main}')
    assert ours == run_c(tmp_path, f"#include <cuda.h>\n{main}", f"-I{packages.toolkit('13')}/include")
    assert len(ours) == 17


# The kinds of the arguments that a handler reads or passes on: pointers, and integers of 8 or 4 bytes.
ARGUMENTS = {
    "address_found": ("pp48", "pp48p"),
    "total_read": ("p4",),
    "memory_info": ("pp",),
    "context_create": ("p44", "pp444", "pp44"),
    "primary_retain": ("p4",),
    "primary_released": ("4",),
    "primary_reset": ("4",),
    "context_destroyed": ("p",),
    "managed_allocate": ("p84",),
    "plain_allocate": ("p8", "p8p", "p8p8"),
    "memory_freed": ("8", "8p"),
    "pool_allocate": ("p8pp",),
    "pool_created": ("pp",),
    "pool_found": ("pp4",),
    "pool_trimmed": ("p8",),
    "pool_destroyed": ("p",),
    "awaits": ("", "p", "p88"),
}


def test_each_hooked_function_takes_the_arguments_that_its_handler_expects(tmp_path):
    include = packages.toolkit("13") / "include"
    typedefs = (include / "cudaTypedefs.h").read_text()
    source = "#include <cudaTypedefs.h>\n#include <stdio.h>\nint main(void) {\n"
    for hook in HOOKS + WAITS:
        name = f"PFN_{hook.name}_v{hook.version}" + hook.symbol[-5:] * bool(hook.flags)
        for parameter in re.findall("[^,]+", re.search(rf"\*{name}\)\((?:void|(.*))\);", typedefs)[1] or ""):
            source += f"{{ {parameter}; putchar(KIND({re.findall(r'[A-Za-z_]+', parameter)[-1]})); }}\n"
        source += 'puts("");\n'
    kind = "-DKIND(x)=(__builtin_classify_type(x) == 5 ? 'p' : '0' + sizeof x)"
    found = run_c(tmp_path, source + "}", kind, f"-I{include}", "-D__CUDA_API_VERSION_INTERNAL", "-w")
    assert [pair for pair in zip(HOOKS + WAITS, found) if pair[1] not in ARGUMENTS[pair[0].handler]] == []
    assert len(found) == len(HOOKS + WAITS) > 20


@pytest.mark.parametrize("card", [50, 60, 70, 75, 80, 90, 100, 120])
def test_the_kernel_of_check_compiles_for_each_generation_of_cards(tmp_path, card):
    (tmp_path / "spin.ptx").write_bytes(worker.PTX)
    subprocess.run([packages.ptxas(), "-Werror", f"-arch=sm_{card}", "spin.ptx"], cwd=tmp_path, check=True)
    assert b".text.spin" in (tmp_path / "elf.o").read_bytes()
