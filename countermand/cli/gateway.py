"""`countermand gateway`."""


def gateway() -> None:
    raise NotImplementedError
