"""What all of a client's operations share: Temporal, a task queue and the config."""

import os
from collections.abc import Sequence
from typing import Any, ClassVar

from temporalio import client as temporal
from temporalio.client import WorkflowExecutionDescription

from countermand.client import attributes, namespace, versions
from countermand.client.rpc import translated
from countermand.model import names
from countermand.model.errors import UsageError
from countermand.model.messages import CancelRequest, Order
from countermand.model.outcome import Outcome
from countermand.settings import config as settings
from countermand.settings.converter import extended

TASK_QUEUE_VARIABLE = "COUNTERMAND_TASK_QUEUE"


class ClientHooks:
    """Where an add-on takes part. The first two may not raise because Temporal is unreachable."""

    async def announce(
        self, client: temporal.Client, run: WorkflowExecutionDescription, cancel: CancelRequest
    ) -> None:
        """The first cancel of the whole run has just become durable, and it keeps nothing."""

    async def after_cancel(
        self,
        client: temporal.Client,
        run: WorkflowExecutionDescription,
        cancel: CancelRequest | None,
    ) -> None:
        """The run has been sent all that it needs. With no `cancel`, it is about to be ended."""

    async def before_order(
        self,
        client: temporal.Client,
        run: WorkflowExecutionDescription,
        order: Order,
        dry_run: bool,
    ) -> None:
        """An undo or a resume is about to be given. Raises UsageError to refuse it."""

    async def complete(
        self, client: temporal.Client, run: WorkflowExecutionDescription, outcome: Outcome
    ) -> None:
        """Add to an Outcome what the run's own histories do not have."""

    async def messages(
        self, client: temporal.Client, run: WorkflowExecutionDescription
    ) -> list[Any] | None:
        """The run's conversation, if that is more than its own loop."""
        return None


class Connection:
    hooks: ClassVar[Sequence[ClientHooks]] = ()

    def __init__(
        self,
        client: temporal.Client,
        *,
        task_queue: str | None = None,
        config: settings.ConfigSource = None,
    ) -> None:
        self.config = settings.load(config)
        self.temporal = extended(client, self.config)
        self.task_queue = task_queue or os.environ.get(TASK_QUEUE_VARIABLE) or names.TASK_QUEUE
        self._checked: set[str] = set()
        self._attributes = attributes.Remembered(self.temporal)

    async def check(self, name: str, *input: Any) -> bool:
        """Raise unless the workers can start `name`, with `input` if given. False if none is up."""
        if not name or name.startswith(names.PREFIX):
            raise UsageError(f"{name!r} is not the name of a delegation")
        with translated(self.temporal):
            fault = await namespace.ask_workers(self.temporal, self.task_queue, name, *input)
            routing = await versions.routing(self.temporal, self.task_queue) if fault else None
        if routing and routing.current and routing.others():
            fault = f"{fault}; so says the current version, {versions.name_of(routing.current)}"
        if fault:
            raise UsageError(fault)
        self._checked.add(name)
        return fault is not None

    async def searchable(self, labels: bool = False) -> bool:
        """Whether a start may carry our search attributes: with `labels`, that one too."""
        known = await self._attributes.get(labels)
        return known.labels if labels else known.keys
