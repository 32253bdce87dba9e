"""Every error that Countermand raises, and how an error becomes one line of text.

    CountermandError
      UsageError          the caller's mistake: a bad argument, input or name
        ConfigError       a bad config or input file, or a variable that it names
        UnknownRun        no run has this id
        Busy              a conversation takes no new run now
      TooLate             an answer came after its question had been cancelled or answered
      Unavailable         Temporal, a worker or the store cannot be reached
        Lost              the store can be reached, and no longer has a value
      WorkFailed          catchable inside a delegation
        StepFailed
        ChildFailed

A cancel is none of these: it is `asyncio.CancelledError`.
"""

from pydantic import ValidationError


class CountermandError(Exception):
    """The base of Countermand's errors. The message names the cause and the fix."""


class UsageError(CountermandError):
    """An argument, an input or a name is wrong."""


class ConfigError(UsageError):
    """A file that the user wrote, or an environment variable that it names, is wrong."""


class UnknownRun(UsageError):
    """No run has this id."""


class Busy(UsageError):
    """The conversation has an open run, or a full queue. Nothing was started."""


class TooLate(CountermandError):
    """The question is no longer open, and the answer changed nothing."""


class Unavailable(CountermandError):
    """Something that Countermand needs cannot be reached."""


class Lost(Unavailable):
    """A value that was in the store is missing or damaged."""

    may_return = False
    """It has only just gone missing, as all do while their volume is not mounted."""


class WorkFailed(CountermandError):
    """A step or a child failed. It has been stopped and undone as far as it could be."""

    def __init__(self, name: str, detail: str) -> None:
        super().__init__(name, detail)
        self.name = name
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.name} failed: {self.detail}"


class StepFailed(WorkFailed):
    """A step ran out of retries, or a question got no answer in time."""


class ChildFailed(WorkFailed):
    """An agent, a branch or a child delegation did not complete."""


def clip(text: str, limit: int = 2000) -> str:
    """`text`, no longer than `limit` and fit to encode: lone surrogates become `?`."""
    text = text if len(text) <= limit else text[: limit - 1] + "…"
    return text.encode(errors="replace").decode()


def describe(error: BaseException) -> str:
    """One line that says what went wrong. It never quotes a rejected value, which may be secret."""
    if isinstance(error, ValidationError):
        text = "; ".join(
            f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" if fault["loc"] else fault["msg"]
            for fault in error.errors()
        )
    elif isinstance(error, CountermandError):
        text = str(error)
    else:
        text = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
    return clip(" ".join(text.split()))
