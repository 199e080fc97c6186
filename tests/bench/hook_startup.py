"""What the start-up hook adds to `python -c pass`, when it cannot write byte code.

The target is for the hook as it is installed, compiled beforehand. A Python of a version that it was not
compiled for starts its compiler first, which costs more than the target even for an empty file.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import shardguard
from shardguard.layers.apply import apply_layers
from shardguard.layers.files import Files
from shardguard.plan import MIB, Gpu, Plan
from shardguard.settings import Settings

PYTHON = "/usr/bin/python3"
ROUNDS = 400
TARGET_MS = 1.0


def milliseconds(env):
    """Of CPU time, since a start waits for nothing, and other work on the machine disturbs that less."""
    _, status, usage = os.wait4(os.posix_spawn(PYTHON, [PYTHON, "-B", "-c", "pass"], env), 0)
    assert status == 0
    return (usage.ru_utime + usage.ru_stime) * 1000


def hooked(package, compiled, empty=False):
    """A step's environment, with a copy of the hook in `package`."""
    site = package / "hook/site"
    site.mkdir(parents=True)
    source = Path(shardguard.__file__).parent / "hook/site/sitecustomize.py"
    (site / source.name).write_text("" if empty else source.read_text())
    if compiled:
        subprocess.run([PYTHON, "-m", "compileall", "-q", site], check=True)
    env = {}
    plan = Plan("0", 512 * MIB, False, [Gpu("0", "", 16384 * MIB, 4, 1, 1, 1)])
    apply_layers(env, plan, Settings().layers, Files(str(package)))
    check = f"import sys; assert (type(sys.meta_path[0]).__name__ == '_Tripwire') != {empty}"
    subprocess.run([PYTHON, "-B", "-c", check], env=env, check=True)
    return env


def main():
    with tempfile.TemporaryDirectory() as folder:
        envs = {
            "no hook": {},
            "the hook as installed": hooked(Path(folder, "installed"), True),
            "the hook without byte code": hooked(Path(folder, "source"), False),
            "an empty file without byte code": hooked(Path(folder, "empty"), False, empty=True),
        }
        rounds = [{name: milliseconds(env) for name, env in envs.items()} for _ in range(ROUNDS)]
    plain = statistics.median(times["no hook"] for times in rounds)
    added = {name: statistics.median(times[name] - times["no hook"] for times in rounds) for name in envs}
    print(f"Python starts in {plain:.2f} ms of CPU time")
    for name in list(envs)[1:]:
        print(f"  {name} adds {added[name]:.2f} ms ({1 + added[name] / plain:.2f} times)")
    missed = added["the hook as installed"] >= TARGET_MS
    print(f"target, under {TARGET_MS:g} ms as installed: {'MISSED' if missed else 'met'}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
