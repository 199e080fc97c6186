"""TensorFlow: puts the cap into each ConfigProto on its way to the runtime.

The settings that `tf.config` keeps are not touched, so a program can still make its own.
"""

import copy
import functools
import os
import re
import sys
from typing import Any

from ..frameworks.tensorflow import NAME, VARIABLE
from ..plan import Cap
from . import shortage
from .caps import as_seen, cap_of, current_plan, ordinals
from .faults import contained, escapes


def _fit(limits: Any, cap: Cap) -> None:
    """Shrinks one GPU's logical devices, in proportion, to its cap. An empty list takes the whole GPU."""
    if not cap.mib:
        raise RuntimeError("logical devices need the GPU's size, which is unknown")
    total = sum(limits)
    if total > cap.mib or not limits:
        limits[:] = [max(limit * cap.mib // total, 1) for limit in limits] or [cap.mib]


@contained(NAME)
def _cap(config: Any) -> None:
    plan = current_plan()
    wanted = config.device_count.get("GPU")
    if not plan or wanted == 0:
        return
    if os.environ.get("TF_GPU_ALLOCATOR") in ("cuda_malloc", "cuda_malloc_async"):
        escapes(NAME, f"TF_GPU_ALLOCATOR={os.environ['TF_GPU_ALLOCATOR']} has no limit")
    options = config.gpu_options
    listed = [int(entry) for entry in options.visible_device_list.split(",") if entry]
    devices = (listed or ordinals(plan))[:wanted]
    caps = [cap_of(plan.leaving_reserve(), ordinal) for ordinal in devices]
    grows = {"true": True, "false": False}.get(os.environ.get(VARIABLE, ""), options.allow_growth)
    asked = options.per_process_gpu_memory_fraction or 1.0
    own = [as_seen(plan, ordinal, asked, not grows) for ordinal in devices]
    logical = options.experimental.virtual_devices
    fractions = {min(each, cap.fraction) for each, cap in zip(own, caps)}
    # The fraction is one for all GPUs, and this variable overrides it.
    fraction_serves = len(fractions) == 1 and "TF_DEVICE_MIN_SYS_MEMORY_IN_MB" not in os.environ
    if logical:
        for device, cap in zip(logical, caps):
            _fit(device.memory_limit_mb, cap)
    elif fraction_serves or not all(cap.mib for cap in caps):
        options.per_process_gpu_memory_fraction = min(fractions)
    else:
        options.ClearField("per_process_gpu_memory_fraction")  # an error beside logical devices
        for each, cap in zip(own, caps):
            logical.add(memory_limit_mb=[max(int((cap.mib or 0) * min(each / cap.fraction, 1)), 1)])


@contained(NAME)
def patch_context(context: Any) -> None:
    started = context.context_safe()
    if started and started._initialized and started.num_gpus():
        escapes(NAME, "it had started before shardguard was imported")
    build_config = context.Context.config.fget

    @functools.wraps(build_config)
    def config(self: Any) -> Any:
        built = build_config(self)
        _cap(built)
        return built

    context.Context.config = property(config)


@contained(NAME)
def patch_sessions(library: Any) -> None:
    """For `tf.compat.v1.Session(config=...)`."""
    make_options = library.TF_NewSessionOptions

    @functools.wraps(make_options)
    def make_capped_options(target: Any = None, config: Any = None) -> Any:
        if config is not None:
            config = copy.deepcopy(config)
            _cap(config)
        return make_options(target=target, config=config)

    library.TF_NewSessionOptions = make_capped_options


@contained(NAME)
def patch_servers(library: Any) -> None:
    """For `tf.distribute.Server`."""
    define = library._make_server_def

    @functools.wraps(define)
    def define_capped(*args: Any, **kwargs: Any) -> Any:
        definition = define(*args, **kwargs)
        _cap(definition.default_session_config)
        return definition

    library._make_server_def = define_capped


def _read_error(text: str) -> "tuple[int, int] | None":
    """'OOM when allocating tensor with shape[4,8] and type float on …/device:GPU:0', or one with no size."""
    named = re.search(r"device:GPU:(\d+)", text)
    if not named or "allocator cpu" in text or not re.search("OOM|[Oo]ut of memory|allocate memory", text):
        return None
    tensorflow, wanted = sys.modules["tensorflow"], shortage.size_after("trying to allocate ", text)
    tensor = re.search(r"shape ?\[([\d,]+)\] and type (\w+)", text)
    if tensor:
        wanted = tensorflow.as_dtype(tensor.group(2)).size
        for length in tensor.group(1).split(","):
            wanted *= int(length)
    held = tensorflow.config.experimental.get_memory_info("GPU:" + named.group(1))["current"]
    return int(named.group(1)), wanted and held + wanted


@contained(NAME)
def patch_errors(errors: Any) -> None:
    shortage.explain_errors(errors.ResourceExhaustedError, _read_error, keeps=True)
