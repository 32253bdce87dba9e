"""The alternatives, each written as its own users would write it."""


class Missing(Exception):
    """A rival cannot be had on this machine. The text says why."""
