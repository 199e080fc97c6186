"""The library declares CUDA's API itself. These compare each declaration with NVIDIA's headers."""

import re
import subprocess

import pytest

from tests.guard.toolchain import FUNCTIONS, GUARD
from tests.guard_toolchains import packages

OWN = (GUARD / "cuda_api.h").read_text()
READ_IN_PART = ("CUmemAllocationProp", "CUmemPoolProps")
CUDA_13_ONLY = ("cuCtxSynchronize_v2",)


def run_c(tmp_path, source, *options):
    command = ["cc", "-Wall", "-Werror", f"-I{GUARD}", *options, "-xc", "-", "-o", tmp_path / "program"]
    built = subprocess.run(command, input=source, text=True, capture_output=True)
    assert built.returncode == 0, built.stderr
    return subprocess.check_output([tmp_path / "program"], text=True).splitlines()


def facts():
    """An expression for every constant, size and offset in cuda_api.h."""
    yield from sorted(set(re.findall(r"\b(CU(?:DA)?_\w+)(?= =| \(\()", OWN)))
    yield from (
        f"sizeof({name})" for name in re.findall(r"^(?:typedef .*[ *]|} )(\w+);", OWN, re.M) if whole(name)
    )
    for body, name in re.findall(r"typedef struct \{(.*?)\} (\w+);", OWN, re.S):
        for field in re.findall(r"(\w+)(?:\[\d+\])?;", body):
            yield from (f"offsetof({name}, {field})", f"sizeof((({name} *)0)->{field})")


def whole(name):
    return name not in (*READ_IN_PART, "CUctxCreateParams", "CUexecAffinityParam")


@pytest.mark.parametrize("major", packages.RUNTIMES)
def test_constants_and_layouts_are_those_of_cuda_h(tmp_path, major):
    lines = "".join(f'printf("%s %lld\\n", "{fact}", (long long)({fact}));\n' for fact in facts())
    main = f"#include <stddef.h>\n#include <stdio.h>\nint main(void) {{ {lines} }}"
    ours = run_c(tmp_path, f'#include "cuda_api.h"\n{main}')
    assert ours == run_c(tmp_path, f"#include <cuda.h>\n{main}", f"-I{packages.toolkit(major)}/include")
    assert len(ours) > 100


@pytest.mark.parametrize("major", packages.RUNTIMES)
def test_each_function_has_nvidias_type_for_its_revision(tmp_path, major):
    """driver.h is compiled over NVIDIA's types, which the test above shows to be the same as ours."""
    source = '#include <cudaTypedefs.h>\n#define GUARD_CUDA_API_H\n#include <stdio.h>\n#include "driver.h"\n'
    source += "int main(void) {\n"
    symbols = [symbol for symbol in FUNCTIONS if major == "13" or symbol not in CUDA_13_ONLY]
    for function in map(FUNCTIONS.get, symbols):
        theirs = f"PFN_{function.name}_v{function.version}" + "_ptsz" * bool(function.flags)
        same = f"__builtin_types_compatible_p({theirs}, {function.symbol}_fn *)"
        source += f'if ({same}) puts("{function.symbol}");\n'
    include = f"-I{packages.toolkit(major)}/include"
    assert run_c(tmp_path, source + "}", include, "-D__CUDA_API_VERSION_INTERNAL") == symbols
