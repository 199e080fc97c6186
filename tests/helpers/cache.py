"""Where the tests keep what is slow to make: framework environments, toolchains and chroots."""

import os
from pathlib import Path


def cache_dir(name):
    """A folder that outlives the checkout and that the users who run test jobs can read."""
    root = Path(os.environ.get("SHARDGUARD_TEST_CACHE") or f"/var/tmp/shardguard-tests-{os.getuid()}")
    for folder in (root, root / name):
        folder.mkdir(parents=True, exist_ok=True)
        if folder.stat().st_uid != os.getuid():
            raise RuntimeError(f"{folder} belongs to another user; name another in SHARDGUARD_TEST_CACHE")
        folder.chmod(0o755)
    return root / name
