"""What an entry in the feed says."""

from typing import Any

from pydantic import Field

from countermand.model.values import Reason, Record


class FeedEntry(Record):
    """A cancel that Temporal has already recorded."""

    reason: Reason
    execution: str | None = None
    """That of the run which was cancelled."""
    steps: list[str] = Field(default_factory=list)
    """If there are any keys here, the run stops only these steps."""
    bulk: dict[str, Any] | None = None
    """Or else the order of a bulk cancel, which says which runs it covers."""
    stop_by: float | None = Field(default=None, allow_inf_nan=False)
