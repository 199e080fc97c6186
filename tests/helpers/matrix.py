"""Builds the checkout and runs its cluster tests on other Slurm releases, each in a Debian chroot.

python -m tests.helpers.matrix [RELEASE...]        as root

TESTS replaces the choice of tests, and MODULE replaces pytest.
"""

import os
import sys

from tests.helpers import chroots

RELEASES = ("bookworm", "trixie", "sid")  # Slurm 22.05, 24.11 and 26.05
TESTS = (
    "tests/unit tests/cluster tests/commands tests/site/monitor "
    "--ignore=tests/site/monitor/test_prometheus.py "
    "tests/site/login tests/site/vendors "
    # Slurm 22.05, on which the other framework tests run, cannot give one job shards of two GPUs.
    "tests/jobs/frameworks/test_driver_layer.py::"
    "test_unequal_shares_stay_with_their_gpus_when_a_script_reorders_them"
)


def passes(release):
    root = chroots.make(release)
    checkout = chroots.copy_checkout(root)
    flags = f"{os.environ.get('PYTEST_FLAGS', '-q')} {os.environ.get('TESTS', TESTS)}".replace("'", "'\\''")
    module = os.environ.get("MODULE") or f"pytest '{flags}'"
    script = f"""
        command -v make >/dev/null || apt-get install -y -qq make >/dev/null
        cd {checkout}
        tools/setup.sh binutils procps strace
        make -s .venv/ready
        echo "== {release}: $(slurmd -V), $(python3 -V)"
        eval .venv/bin/python -m {module}
    """
    return chroots.run(root, script).returncode == 0


if __name__ == "__main__":
    failed = [release for release in sys.argv[1:] or RELEASES if not passes(release)]
    sys.exit(f"failed on: {' '.join(failed)}" if failed else 0)
