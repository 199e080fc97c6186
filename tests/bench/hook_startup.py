"""What the start-up hook adds to `python -c pass`, with no cached byte code and no way to write any."""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import shardguard
from shardguard.layers.apply import Files, apply
from shardguard.plan import MIB, Gpu, Plan
from shardguard.record import Edits
from shardguard.settings import Settings

PYTHON = "/usr/bin/python3"
PAIRS = 1000
TARGET_MS = 1.0


def milliseconds(env):
    start = time.perf_counter()
    subprocess.run([PYTHON, "-B", "-c", "pass"], env=env, check=True)
    return (time.perf_counter() - start) * 1000


def main():
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder, "shardguard")
        source = Path(shardguard.__file__).parent
        shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))
        hooked = {}
        plan = Plan("0", 512 * MIB, False, [Gpu("0", "", 16384 * MIB, 4, 1, 1, 1)])
        apply(Edits(hooked), plan, Settings(), Files(str(package)))
        check = "import sys; assert type(sys.meta_path[0]).__name__ == '_Tripwire'"
        subprocess.run([PYTHON, "-B", "-c", check], env=hooked, check=True)
        pairs = [(milliseconds({}), milliseconds(hooked)) for _ in range(PAIRS)]
    plain = statistics.median(without for without, _ in pairs)
    added = statistics.median(with_hook - without for without, with_hook in pairs)
    print(f"Python starts in {plain:.2f} ms; the hook adds {added:.2f} ms ({1 + added / plain:.2f} times)")
    print(f"target: under {TARGET_MS:g} ms: {'met' if added < TARGET_MS else 'MISSED'}")
    return int(added >= TARGET_MS)


if __name__ == "__main__":
    sys.exit(main())
