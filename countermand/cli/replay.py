"""`countermand replay`."""


def replay() -> None:
    raise NotImplementedError
