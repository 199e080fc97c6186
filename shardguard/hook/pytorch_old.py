"""For PyTorch 2.9 and older, which take no fraction from a variable and need a context to set one."""

import functools
import os
import re
import sys

from ..frameworks import alloc_conf
from ..frameworks.pytorch import HIDING, NAME
from . import driver
from .faults import contained

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .pytorch import Fractions

# They start CUDA and need no context, so they work on a full GPU.
QUERIES = ("get_device_properties", "current_device", "init")


def is_old() -> bool:
    version = __import__("torch.version", fromlist=["__version__"]).__version__
    return [int(number) for number in re.findall(r"\d+", version)[:2]] < [2, 10]


@contained(NAME)
def _drop_fraction() -> None:
    """Scripts copy PYTORCH_ALLOC_CONF, with our fraction, into the old name, where that key is fatal."""
    for name in HIDING:
        settings, broken = alloc_conf.parse(os.environ.get(name, ""))
        if settings.pop(alloc_conf.FRACTION, None) and not broken:
            os.environ[name] = alloc_conf.render(settings)


def patch(cuda: "Any", fractions: "Fractions") -> None:
    _drop_fraction()
    native: "Any" = sys.modules["torch._C"]
    start_cuda, get_device = cuda._lazy_init, native._cuda_getDevice

    @functools.wraps(start_cuda)
    def start_cuda_capped() -> None:
        """PyTorch's C++ calls this before each CUDA operation, until it has returned once."""
        if not cuda.is_initialized():
            _drop_fraction()
            start_cuda()
        if not fractions.no_room or driver.is_guarded():
            return
        if sys._getframe(1).f_code.co_name in QUERIES:
            native._cuda_getDevice = lambda: 0  # the real one would be that one call; no other can be current
            return
        contained(NAME)(fractions.start)()
        if fractions.no_room:
            raise fractions.no_room  # as the operation would; the program's next try comes here again
        native._cuda_getDevice = get_device

    cuda._lazy_init = start_cuda_capped
