"""Other people's text, made safe for one line of a message or a log. Runs on Python 3.6."""

SHOWN = 80


def quote(text: str) -> str:
    """`text` in quotes, cut short, with control characters and undecodable bytes escaped."""
    return repr(text[:SHOWN]) + ("..." if len(text) > SHOWN else "")


def word(text: str) -> str:
    """`text` as it is where that is one plain word, and otherwise quoted and without spaces or '='."""
    if 0 < len(text) <= SHOWN and all(c.isalnum() or c in "_-.,:/+@%" for c in text):
        return text
    return quote(text).replace(" ", r"\x20").replace("=", r"\x3d")


def plain(text: str) -> str:
    """Escapes whatever does not print: control characters, changes of direction and undecodable bytes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else _escape(c) for c in text)


def listed(names: "list[str]", most: int) -> str:
    """'n1, n2 and 5 more'."""
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def _escape(character: str) -> str:
    if "\udc80" <= character <= "\udcff":
        return f"\\x{ord(character) - 0xDC00:02x}"
    return ascii(character)[1:-1]
