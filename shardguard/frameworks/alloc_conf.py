"""PyTorch's allocator settings, read as PyTorch reads them.

    max_split_size_mb:512, roundup_power2_divisions:[256:1,>:2], per_process_memory_fraction:0.5

PyTorch drops white space wherever it stands, allows one trailing comma, and lets the last of a repeated key
win. It aborts on most other flaws, so keys and values are checked for their shape only.
"""

FRACTION = "per_process_memory_fraction"


def _entries(text: str) -> "list[str]":
    entries: "list[list[str]]" = []
    in_list = False
    for piece in text.split(","):
        if in_list or (entries and piece.isdigit()):  # '0,25' is one bad value, not the value 0
            entries[-1].append(piece)
        else:
            entries.append([piece])
        in_list = (in_list or "[" in piece) and "]" not in piece
    return [",".join(pieces) for pieces in entries]


def _is_plain(token: str, marks: str = ":,[]") -> bool:
    return not any(mark in token for mark in marks)


def parse(text: str) -> "tuple[dict[str, str], list[str]]":
    """The settings, and the entries that are not `key:value`.

    >>> parse("backend: native,max_split_size_mb=512")
    ({'backend': 'native'}, ['max_split_size_mb=512'])
    """
    settings, broken = {}, []
    entries = _entries("".join(text.split()))
    if not entries[-1]:
        entries.pop()
    for entry in entries:
        key, _, value = entry.partition(":")
        is_list = value[:1] + value[-1:] == "[]" and _is_plain(value[1:-1], "[]")
        if key and value and _is_plain(key) and (is_list or _is_plain(value)):
            settings[key] = value
        else:
            broken.append(entry)
    return settings, broken


def render(settings: "dict[str, str]") -> str:
    return ",".join(key + ":" + value for key, value in settings.items())


def fraction(text: str) -> "float | None":
    """The fraction that PyTorch takes from a value, or None where it refuses it.

    Like C's `strtod`, it reads the longest number at the start: '0.5.' is 0.5, and '0x0.4p0' is 0.25.
    """
    text = text[:64].partition("_")[0].encode("ascii", "replace").decode()
    for end in range(len(text), 0, -1):
        try:
            number = float.fromhex(text[:end]) if "x" in text[:end].lower() else float(text[:end])
        except OverflowError:
            return None
        except ValueError:
            continue
        return number if 0 <= number <= 1 else None
    return None
