"""Numbers and sizes, as people type them and read them. The hook loads this, so it runs on Python 3.6."""

UNITS = {"k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


def is_count(text: str) -> bool:
    """ASCII digits alone, and few enough for 64 bits."""
    return 0 < len(text) < 19 and not text.strip("0123456789")


def parse_count(text: str) -> int:
    if not is_count(text):
        raise ValueError(f"{text[:40]!r} is not a count")
    return int(text)


def is_decimal(text: str) -> bool:
    return is_count(text.replace(".", "", 1))


def parse_size(text: str) -> int:
    """Bytes in '512M', '1.5G', '10GiB' or '10gb', all in powers of 1024. A bare number is MiB."""
    lower = text.strip().lower()
    number = lower.rstrip("kmgtib")
    unit = lower[len(number) :] or "m"
    number = number.rstrip()
    if not is_decimal(number) or unit[0] not in UNITS or unit[1:] not in ("", "b", "ib"):
        raise ValueError("expected a size such as 512M or 1.5G")
    whole, _, places = number.partition(".")
    size: int = int(whole + places) * UNITS[unit[0]] // 10 ** len(places)
    if size >= 1 << 50:
        raise ValueError("expected a size below 1024T")
    return size


def describe(size: int) -> str:
    """'3.5 GiB' or '256 MiB', rounded down, so that it never promises more than there is."""
    unit, name = (UNITS["g"], "GiB") if size >= UNITS["g"] else (UNITS["m"], "MiB")
    whole, hundredths = divmod(size * 100 // unit, 100)
    return f"{whole}.{hundredths:02d}".rstrip("0").rstrip(".") + " " + name
