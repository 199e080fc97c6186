"""Other people's text, for a table, a log or a label."""


def plain(text: str) -> str:
    """Escapes whatever does not print: control characters, changes of direction and undecodable bytes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else _escape(c) for c in text)


def _escape(character: str) -> str:
    if "\udc80" <= character <= "\udcff":
        return f"\\x{ord(character) - 0xDC00:02x}"
    return ascii(character)[1:-1]
