"""Where the parts of an installation lie under its prefix."""

from pathlib import Path


class Installation:
    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        self.command = prefix / "bin/shardguard"
        self.plugin = prefix / "lib/slurm/spank_shardguard.so"
        self.conf = prefix / "share/shardguard/10-shardguard.conf"
        self.library = prefix / "lib/shardguard"
        self.manifest = self.library / "build.json"  # the Slurm and the Python that it was built for
        self.policy = self.library / "policy.so"
        self.warm_policy = self.library / "warm-policy"
        self.guard = self.library / "libshardguard.so"
        self.simulator = self.library / "simulator"  # compiled, in a deb or an rpm only
        self.packages = self.library / "python"
        self.bindings = self.packages / "_shardguard_slurm.abi3.so"
        self.loaded = (self.bindings, self.guard, self.warm_policy, self.policy)  # what the plugin needs

    def plugstack_line(self, settings: str = "") -> str:
        return f"optional {self.plugin} {settings}".strip()
