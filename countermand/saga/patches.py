"""Whether a change to workflow code applies at this point of a run.

`workflow.patched` gives one answer for a run's whole life. A run that once passed a changed point
under older code would then never get the change. So such a run asks again in each workflow task,
and has the change from the first that is not a replay.
"""

import asyncio
from weakref import WeakKeyDictionary

from temporalio import workflow

from countermand.model import names

_on: WeakKeyDictionary[asyncio.AbstractEventLoop, set[str]] = WeakKeyDictionary()
"""Each workflow is an event loop of its own."""


def is_on(patch: str) -> bool:
    """Ask only where the versions differ, for the first yes adds a marker to history."""
    on = _on.setdefault(asyncio.get_running_loop(), set())
    marker = names.PATCH if patch.startswith(f"{names.PATCH}.") else patch
    task = workflow.info().get_current_history_length()
    if patch not in on and (workflow.patched(marker) or workflow.patched(f"{patch}@{task}")):
        on.add(patch)
    return patch in on
