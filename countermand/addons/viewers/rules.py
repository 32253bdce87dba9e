"""Who is streaming a run, and until when each one counts."""

from typing import Literal

from pydantic import Field

from countermand.model.messages import CancelRequest
from countermand.model.values import Record

RENEW = 5.0
"""Seconds between a gateway's reports that a stream is still open."""
SILENCE = 15.0
"""How long a stream counts without such a report, as when its gateway has died."""
SECOND_CHANCE = 5.0
"""More time after that, from when it is noticed: it may be Temporal that was down."""


class Presence(Record):
    """A gateway's report of one stream.

    attached  it is open
    dropped   it has closed before its end, and still counts for `seconds`
    ended     it has come to the run's end or to a question, so the run needs no viewer
    """

    viewer: str
    state: Literal["attached", "dropped", "ended"]
    seconds: float = 0
    sent: float = 0
    cancel: CancelRequest | None = None


class Viewers(Record):
    run: str
    attached: dict[str, float] = Field(default_factory=dict)
    """Until when each open stream counts."""
    dropped_until: float | None = None
    cancel: CancelRequest | None = None

    def take(self, news: Presence, now: float) -> None:
        self.cancel = news.cancel or self.cancel
        is_new = self.attached.pop(news.viewer, None) is None
        if news.state == "ended":
            self.attached, self.dropped_until = {}, None
        elif news.state == "dropped":
            # From when it was sent, for a worker may have been long in coming.
            until = min(news.sent, now) + news.seconds
            self.dropped_until = max(until, self.dropped_until or until)
        else:
            self.attached = {id: until for id, until in self.attached.items() if until > now}
            self.attached[news.viewer] = now + news.seconds
            if is_new:  # Whoever was waited for is back, and a Stop of theirs must not wait.
                self.dropped_until = None

    @property
    def until(self) -> float | None:
        """When the run is to be cancelled, unless there is more news. None if it is not."""
        dropped = [] if self.dropped_until is None else [self.dropped_until]
        return max([*self.attached.values(), *dropped], default=None)
