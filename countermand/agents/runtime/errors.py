"""What can go wrong with a request to an agent, in the same words for every protocol."""

from typing import Literal

from countermand.model.errors import clip

Kind = Literal[
    "no connection",
    "no answer",
    "no evidence",
    "broken reply",
    "internal error",
    "not found",
    "not cancelable",
    "unsupported",
    "rejected",
    "not authorized",
    "rate limited",
    "misconfigured",
]
_IN_DOUBT = ("no answer", "no evidence", "broken reply", "internal error")


class AgentError(Exception):
    """A request that gave no result. `retry_in` is set if the same one may succeed later."""

    def __init__(
        self, kind: Kind, detail: str, retry_in: float | None = None, in_doubt: bool = False
    ) -> None:
        super().__init__(kind, detail)
        self.kind = kind
        self.detail = detail
        self.retry_in = retry_in
        self.in_doubt = in_doubt or kind in _IN_DOUBT

    def __str__(self) -> str:
        return f"{self.kind} ({clip(' '.join(self.detail.split()), 400)})"

    @property
    def declined(self) -> bool:
        """Whether it is certain that the agent did not act on the request."""
        return not self.in_doubt


class UnknownTask(AgentError):
    """The agent itself has said so. A bare 404 may be a proxy's."""
