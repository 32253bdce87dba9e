"""`countermand probe`."""


def probe() -> None:
    raise NotImplementedError
