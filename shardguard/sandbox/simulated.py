"""A sandbox whose GPUs are simulated, so that its jobs can really ask for memory and be refused."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..installation import Installation
from ..installer import simulator
from . import config
from .cluster import Cluster
from .simgpu import SimulatedGpus

CONTEXT_MIB = 512  # about what a real context takes


class SimulatedCluster(Cluster):
    """Every node sees the same cards. Jobs have `nvidia-smi` and `take-gpu-memory` on PATH."""

    def __init__(
        self,
        installation: Installation,
        settings: str,
        layouts: Sequence[config.Layout],
        memory_mib: Sequence[int],
        **options: Any,
    ) -> None:
        super().__init__(installation, settings, layouts, **options)
        try:
            built = simulator.unpack(installation, self.folder / "simulator")
            self.gpus = SimulatedGpus(self.folder / "gpus", memory_mib, context_mib=CONTEXT_MIB, built=built)
        except BaseException:
            self.stop()
            raise

    def environment(self, user: str | None = None) -> dict[str, str]:
        env, own = super().environment(user), str(self.folder / "gpus")
        for name in ("PATH", "LD_LIBRARY_PATH"):
            env[name] = ":".join(filter(None, (own, env.get(name))))
        return env
