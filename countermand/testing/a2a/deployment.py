"""The host or proxy in front of a simulated agent."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(kw_only=True)
class Deployment:
    card_path: str = "/.well-known/agent-card.json"
    card_names: str | None = None
    """The URL in its card, if that is not where it is served."""
    query: Mapping[str, str] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    """What every request must carry."""
    session_header: str | None = None
    """A request finds a task only if this header is as it was in the send."""
    uuid_contexts: bool = False
    """It refuses a `contextId` that is no UUID."""
    refusal: tuple[int, float, bool] = field(default=(429, 0, False), init=False)

    def throttle(self, seconds: float, status: int = 429, *, retry_after: bool = True) -> None:
        """Turn every request away for so long."""
        self.refusal = status, time.monotonic() + seconds, retry_after
