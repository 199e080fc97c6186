"""What a launch may import."""

import subprocess
import sys

from tests.helpers.clusters import CHECKOUT

IMPORTED = """
import sys
before = set(sys.modules)
package = sys.modules["shardguard"] = type(sys)("shardguard")
package.__path__ = [sys.argv[1]]
from shardguard.launch import ending, growth, measuring, process, server
print(*set(sys.modules) - before)
"""


def test_the_policy_imports_nothing_but_its_own_modules_and_built_in_ones():
    command = [sys.executable, "-I", "-S", "-B", "-c", IMPORTED, CHECKOUT / "shardguard"]
    modules = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    own = {name for name in modules if name.split(".")[0] == "shardguard"}
    assert "shardguard.policy" in own
    # Some builds of Python have the last three as extension modules, which need no other.
    allowed = {
        "__future__",
        "errno",
        "posix",
        "pwd",
        "time",
        "_signal",
        "_thread",
        "fcntl",
        "select",
        "_socket",
    }
    assert modules - own <= allowed
    assert not [
        name for name in own if name.split(".")[-1] in ("commands", "monitor", "sandbox", "installer")
    ]
