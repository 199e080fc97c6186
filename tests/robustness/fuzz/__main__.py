"""Runs every fuzzer in turn: python -m tests.robustness.fuzz SECONDS [NAME...]

A failing input is left in the working directory as crash-*; make it a test.
"""

import subprocess
import sys

from tests.helpers.cache import cache_dir
from tests.helpers.clusters import CHECKOUT
from tests.robustness.fuzz import seeds

C_SOURCES = {
    "c_readers": ["tests/robustness/fuzz/c_readers.c", "spank/option.c", "spank/config.c"],
    "carrying": [
        "tests/robustness/fuzz/carry_fuzzer.c",
        "-Iguard",
        *(f"guard/{name}.c" for name in ("carry", "search_paths", "variables", "fractions", "message")),
    ],
    "plans": [
        "tests/robustness/fuzz/plan_fuzzer.c",
        "-Iguard",
        "guard/plan.c",
        "guard/ledger.c",
        "guard/message.c",
    ],
}


def command(name):
    if name not in C_SOURCES:
        return [sys.executable, "-m", "tests.robustness.fuzz.parsers", name]
    program = cache_dir("fuzzers") / name
    flags = ["-g", "-O1", "-D_GNU_SOURCE", "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
    subprocess.run(["clang", *flags, "-o", program, *C_SOURCES[name]], cwd=CHECKOUT, check=True)
    if name in seeds.SEEDS:
        return [program, seeds.folder(name)]
    return [program, cache_dir(f"fuzz-{name}"), CHECKOUT / "tests/robustness/fuzz" / name]


def main(seconds, names):
    failed = []
    for name in names or {**seeds.SEEDS, **C_SOURCES}:
        flags = [f"-max_total_time={seconds}", "-timeout=20", "-max_len=2048"]
        result = subprocess.run([*command(name), *flags], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        lines = result.stdout.decode(errors="replace").splitlines()
        print(f"{name}:", *(lines[-40:] if result.returncode else lines[-1:]), sep="\n  ", flush=True)
        failed += [name] if result.returncode else []
    return f"failed: {' '.join(failed)}" if failed else 0


sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
