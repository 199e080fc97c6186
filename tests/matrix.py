"""Builds the checkout and runs its cluster tests on other Slurm releases, each in a Debian chroot.

python -m tests.matrix [RELEASE...]        as root; PYTEST_FLAGS replaces the choice of tests
"""

import os
import sys

from tests import chroots

RELEASES = ("bookworm", "trixie", "sid")  # Slurm 22.05, 24.11 and 26.05
TESTS = "-q tests/unit tests/cluster tests/commands tests/monitor --ignore=tests/monitor/test_prometheus.py"


def passes(release):
    root = chroots.make(release)
    checkout = chroots.copy_checkout(root)
    flags = (os.environ.get("PYTEST_FLAGS") or TESTS).replace("'", "'\\''")
    script = f"""
        command -v make >/dev/null || apt-get install -y -qq make >/dev/null
        cd {checkout}
        make -s setup .venv/ready
        echo "== {release}: $(slurmd -V), $(python3 -V)"
        eval .venv/bin/python -m pytest '{flags}'
    """
    return chroots.run(root, script).returncode == 0


if __name__ == "__main__":
    failed = [release for release in sys.argv[1:] or RELEASES if not passes(release)]
    sys.exit(f"failed on: {' '.join(failed)}" if failed else 0)
