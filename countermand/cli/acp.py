"""`countermand acp`."""


def acp() -> None:
    raise NotImplementedError
