"""TorchScript and torch.ops start CUDA in C++ alone, past the Python that sets the fraction.

These ways in are watched until CUDA has started. A call that names a CUDA device starts it through Python.
"""

import os
import sys
from collections.abc import Callable
from typing import Any

from ..frameworks.pytorch import HIDING, NAME, VARIABLE, fraction_in
from . import driver
from .faults import contained
from .pytorch import is_old

_originals: "list[tuple[Any, str, Any]]" = []
_cpu_graphs: "dict[int, object]" = {}  # scripts already searched, kept alive so that no id is reused


def _is_cuda(value: object) -> bool:
    if isinstance(value, str):
        return value.partition(":")[0] == "cuda"
    return isinstance(value, sys.modules["torch._C"].device) and value.type == "cuda"


def _operator_names_cuda(*args: Any, **kwargs: Any) -> bool:
    device = kwargs.get("device")
    return any(map(_is_cuda, (*args, device))) or (type(device) is int)


def _script_names_cuda(script: Any, *args: Any, **kwargs: Any) -> bool:
    if any(map(_is_cuda, (*args, *kwargs.values()))):
        return True
    if id(script) in _cpu_graphs:
        return False
    if len(_cpu_graphs) > 100:
        _cpu_graphs.clear()
    _cpu_graphs[id(script)] = script
    graph = str(script.inlined_graph)
    return 'value="cuda' in graph or "aten::cuda" in graph


def _archive_names_cuda(unit: object, source: "str | bytes", map_location: object, *rest: object) -> bool:
    if map_location is not None:
        return _is_cuda(map_location)
    import io
    import zipfile

    with zipfile.ZipFile(io.BytesIO(source) if isinstance(source, bytes) else source) as archive:
        pickles = [name for name in archive.namelist() if name.endswith(("/data.pkl", "/constants.pkl"))]
        return any(b"cuda:" in archive.read(name) for name in pickles)


def _watch(owner: Any, name: str, names_cuda: "Callable[..., bool]") -> None:
    original = vars(owner)[name]
    call = getattr(owner, name)

    # The annotations must be strings: PyTorch inspects this signature as it is imported, and refuses others.
    def watched(*args: "Any", **kwargs: "Any") -> "Any":
        cuda = sys.modules.get("torch.cuda")
        try:
            is_due = bool(cuda and not cuda.is_initialized() and names_cuda(*args, **kwargs))
        except Exception:  # such as a damaged archive, which the call itself reports better
            is_due = False
        if cuda and is_due and cuda.is_available():
            cuda._lazy_init()
        if cuda and getattr(cuda, "_initialized", False):
            for each in _originals:
                setattr(*each)
        return call(*args, **kwargs)

    _originals.append((owner, name, original))
    setattr(owner, name, watched)


@contained(NAME)
def patch(ops: Any) -> None:
    native = sys.modules["torch._C"]
    if not hasattr(native, "_cuda_getDeviceCount") or driver.is_guarded():
        return
    is_hidden = any(name in os.environ for name in HIDING)
    if fraction_in(os.environ.get(VARIABLE, "")) is not None and not (is_hidden or is_old()):
        return  # the variable holds it
    for kind in (ops.OpOverload, ops.OpOverloadPacket):
        _watch(kind, "__call__", _operator_names_cuda)
    for kind in (native.ScriptMethod, native.ScriptFunction):
        _watch(kind, "__call__", _script_names_cuda)
    for name in ("import_ir_module", "import_ir_module_from_buffer"):
        _watch(native, name, _archive_names_cuda)
