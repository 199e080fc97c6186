"""Questions to the CUDA driver, none of which creates a context. Without a driver nothing is known.

They start the driver, which a forked child then cannot use, so they wait until the framework starts it too.
"""

from typing import Any


def _library(name: "str | None") -> Any:
    """None where it, or ctypes, is missing."""
    try:
        import ctypes

        return ctypes.CDLL(name)
    except (ImportError, OSError):
        return None


def _driver() -> Any:
    driver = _library("libcuda.so.1")
    return driver if driver and driver.cuInit(0) == 0 else None


def _ask(size: int, name: str, *arguments: int) -> bytes:
    """What a call writes to its first argument; empty if it fails."""
    function = getattr(_driver(), name, None)
    if not function:
        return b""
    from ctypes import create_string_buffer

    answer = create_string_buffer(size)
    return b"" if function(answer, *arguments) else answer.raw


def exported(name: str) -> Any:
    """A function of the driver layer's library, or None."""
    return getattr(_library(None), name, None)


def is_guarded() -> bool:
    """Whether the driver layer's library is in this process. It does not start the driver."""
    return bool(exported("shardguard_flag"))


def _call_library(name: str, *arguments: int) -> int:
    """For those of its functions that take and give only whole numbers. 0 without the library."""
    function = exported(name)
    if not (function and _driver()):
        return 0
    from ctypes import c_uint64

    function.restype = c_uint64
    return int(function(*map(c_uint64, arguments)))


def real_memory(ordinal: int) -> int:
    """The size of the card, whatever the library shows. 0 without the library."""
    return _call_library("shardguard_card", ordinal)


def flag(ordinal: int, flags: int) -> None:
    """Sets flags of `ledger` for the job's receipt, where the library is."""
    _call_library("shardguard_flag", ordinal, flags)


def note_need(ordinal: int, budget: int) -> None:
    """Tells the job's account of a refusal by a framework's cap, and of the budget that it would take."""
    _call_library("shardguard_need", ordinal, budget)


def refusal() -> "tuple[bool, str]":
    """Whether the library has printed a refusal, and the text of its latest since the last call."""
    take = exported("shardguard_refusal")
    if not take:
        return False, ""
    from ctypes import c_size_t, create_string_buffer

    line = create_string_buffer(1024)
    return bool(take(line, c_size_t(len(line)))), line.value.decode(errors="replace")


def count() -> int:
    return int.from_bytes(_ask(4, "cuDeviceGetCount"), "little")


def memory(ordinal: int) -> int:
    return int.from_bytes(_ask(8, "cuDeviceTotalMem_v2", ordinal), "little")


def uuid(ordinal: int) -> str:
    """As NVML spells a card's. Only the second revision of the call tells MIG instances apart."""
    digits = (_ask(16, "cuDeviceGetUuid_v2", ordinal) or _ask(16, "cuDeviceGetUuid", ordinal)).hex()
    groups = ("GPU", digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:])
    return "-".join(groups) if digits else ""


def has_context(ordinal: int) -> bool:
    driver = _driver()
    if not driver:
        return False
    from ctypes import byref, c_int

    active = c_int()
    driver.cuDevicePrimaryCtxGetState(ordinal, byref(c_int()), byref(active))
    return bool(active.value)


def destroy_context(ordinal: int) -> None:
    """What cudaDeviceReset does, if there is one. The runtime makes it again when it needs it."""
    if has_context(ordinal):
        _driver().cuDevicePrimaryCtxReset(ordinal)
