"""Makes text from users and agents fit to display: harmless to what shows it, and short."""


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


def some(names: list[str], most: int = 20) -> str:
    """The first few, and how many more there are."""
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more} more" if more > 0 else "")
