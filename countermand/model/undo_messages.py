"""The times of an undo that is a message to an agent, which a run of its own sends."""

import math

from countermand.model.messages import GRACE

TIMEOUT = 300.0
ATTEMPT_SECONDS = 30
"""Attempts are short, since only an attempt's time-out shows that its worker has died."""
WAIT_SECONDS = 20
_SPARE_ATTEMPTS = 5


def attempts(timeout: float) -> int:
    """Enough to outlast the run that sends a message with this time-out."""
    return math.ceil((timeout + GRACE) / WAIT_SECONDS) + _SPARE_ATTEMPTS
