"""Serve this module too on a worker that a test kills, and its death is noticed sooner.

Never import it: it changes the whole process.
"""

from datetime import timedelta

from countermand.saga import watches
from countermand.worker import plugin

watches.SILENCE = timedelta(seconds=6)
plugin._WATCH_HEARTBEAT = 1
