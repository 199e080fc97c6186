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


def facts(header):
    """An expression for every constant, size and offset in one of our headers."""
    yield from sorted(set(re.findall(r"\b((?:CU|CUDA|NVML)_\w+|nvmlMemory_v2)(?= =| \(\()", header)))
    yield from (
        f"sizeof({name})" for name in re.findall(r"^(?:typedef .*[ *]|} )(\w+);", header, re.M) if whole(name)
    )
    for body, name in re.findall(r"typedef struct \{(.*?)\} (\w+);", header, re.S):
        for field in re.findall(r"(\w+)(?:\[\d+\])?;", body):
            yield from (f"offsetof({name}, {field})", f"sizeof((({name} *)0)->{field})")


def whole(name):
    return name not in (*READ_IN_PART, "CUctxCreateParams", "CUexecAffinityParam")


def printing(header):
    lines = "".join(f'printf("%s %lld\\n", "{fact}", (long long)({fact}));\n' for fact in facts(header))
    return f"#include <stddef.h>\n#include <stdio.h>\nint main(void) {{ {lines} }}"


@pytest.mark.parametrize("major", packages.RUNTIMES)
def test_constants_and_layouts_are_those_of_cuda_h(tmp_path, major):
    main = printing(OWN)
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


def test_nvmls_constants_and_layouts_are_those_of_nvml_h(tmp_path):
    main = printing((GUARD / "nvml_api.h").read_text())
    ours = run_c(tmp_path, f'#include "nvml_api.h"\n{main}')
    assert ours == run_c(tmp_path, f'#include "{packages.nvml_headers()}/nvml.h"\n{main}')
    assert len(ours) > 30


def test_each_function_of_nvml_has_nvidias_type(tmp_path):
    symbols = [
        "".join(pair) for pair in re.findall(r"X\((nvml\w+), (\w*),", (GUARD / "functions.h").read_text())
    ]
    source = f'#define NVML_NO_UNVERSIONED_FUNC_DEFS\n#include "{packages.nvml_headers()}/nvml.h"\n'
    source += '#define GUARD_NVML_API_H\n#include <stdio.h>\n#include "driver.h"\nint main(void) {\n'
    for symbol in symbols:
        source += f'if (__builtin_types_compatible_p(__typeof__({symbol}), {symbol}_fn)) puts("{symbol}");\n'
    assert run_c(tmp_path, source + "}") == symbols
    assert len(symbols) == 9
