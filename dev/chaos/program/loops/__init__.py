"""Real frameworks' loops in the workflow. A worker imports only those that its piece has."""

from datetime import timedelta

from dev.chaos.program.steps import ATTEMPT

TURN = timedelta(seconds=3 * ATTEMPT)
"""A run that is terminated or reset in a turn waits out its time-out, by default ten minutes."""
