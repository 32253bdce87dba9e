"""Keeps text from users and agents from acting on whatever displays it."""


def plain(text: str, lines: bool = False) -> str:
    """`text` with its control characters spelled out. Line breaks stay only if `lines`."""
    if text.isprintable():
        return text
    kept = "\n\t\u200c\u200d" if lines else "\u200c\u200d"
    return "".join(
        char
        if char.isprintable() or char in kept
        else " "
        if char.isspace()
        else char.encode("unicode_escape").decode()
        for char in text
    )
