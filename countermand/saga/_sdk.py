"""What workflow code needs of Temporal's SDK, and the SDK has no public way to give.

`worker/_sdk.py` has the rest, and `tests/worker/test_sdk.py` the tests of both.
"""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from temporalio import workflow

from countermand.model.journal import Write
from countermand.saga import replays

if TYPE_CHECKING:
    from temporalio.bridge.proto.workflow_activation import WorkflowActivation


def activity_name(function: object) -> str | None:
    """The name that `@activity.defn` gave it."""
    name = getattr(getattr(function, "__temporal_activity_definition", None), "name", None)
    return name if isinstance(name, str) else None


class Activations:
    """Shows a run the reset or the cancel that has come in the same workflow task as a signal.

    The SDK runs a workflow's code on the task's signals and updates before it applies the rest. So
    a run that a signal woke would start work that a cancel forbids, or under a key that a reset has
    used. This reads each of the current workflow's activations before the SDK does.
    """

    def __init__(self, catch_up: Callable[[list[Write]], object]) -> None:
        self._catch_up = catch_up
        self.cancel: str | None = None
        """What `workflow.cancellation_reason()` gives, or is about to."""
        self._seed: int | None = None
        instance: Any = asyncio.get_running_loop()  # A `WorkflowInstance` is its own event loop.
        self._activate, instance.activate = instance.activate, self._read_ahead
        # The SDK checks no condition unless something is ready to run, and a reset readies nothing.
        workflow.register_random_seed_callback(lambda _: instance.call_soon(lambda: None))

    def random_seed(self) -> int:
        """What `workflow.random_seed()` gives, or is about to."""
        return workflow.random_seed() if self._seed is None else self._seed

    def _read_ahead(self, activation: "WorkflowActivation") -> object:
        if activation.is_replaying and (writes := replays.offered(activation.run_id)):
            self._catch_up(writes)
        for job in activation.jobs:
            if job.HasField("update_random_seed"):
                self._seed = job.update_random_seed.randomness_seed
            elif job.HasField("cancel_workflow"):
                self.cancel = job.cancel_workflow.reason
        if any(job.HasField("update_random_seed") for job in activation.jobs):
            # An update that a reset repeats comes before later signals, but after them in a replay.
            activation.jobs.sort(key=lambda job: job.HasField("do_update"))
        return self._activate(activation)
