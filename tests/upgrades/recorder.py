"""Reads the histories of a scene's runs, with what this version makes of them."""

import base64
import contextlib
import hashlib
import json
import socket
import sys
import tempfile
from functools import partial

from temporalio.client import Client
from temporalio.service import RPCError

from countermand.model import names
from countermand.model.outcome import outcome_of
from countermand.worker.serve import connect_for, running
from tests.support.fleet import ROOT, eventually, shown
from tests.upgrades import delegations

try:
    from countermand.client.history.reader import History
except ImportError:  # The code is that of 0.2.0.
    from countermand.client.history import History


class Recorder:
    """One scene's client, agent and model, and the recordings that it has made so far."""

    def __init__(self, address, task_queue, config, agent, model):
        self._address, self._task_queue, self.config = address, task_queue, config
        self.agent, self.model = agent, model
        self.recordings = {}

    @contextlib.asynccontextmanager
    async def serving(self, module=delegations):
        connect = partial(Client.connect, self._address, identity="recorder")
        self.client = await connect_for([module], self._task_queue, self.config, connect)
        self._module = module.__name__
        async with running(self.client, [module]):
            yield self.client

    def handle(self, run):
        return self.client.temporal.get_workflow_handle(run.id)

    async def guided(self, delegation, input=None, *, id, **options):
        run = await self.client.start(delegation, input, id=id, **options)
        await shown(run, is_guided)
        return run

    async def has(self, id, event, count=1):
        """Wait for an event of this kind, such as `timer_started`."""

        async def check():
            with contextlib.suppress(RPCError):  # It has yet to start.
                events = (await self.client.temporal.get_workflow_handle(id).fetch_history()).events
                return sum(each.HasField(f"{event}_event_attributes") for each in events) >= count

        await eventually(check)

    async def start(self, id, first, message, until, **options):
        run = await self.client.start(delegations.journey, [first, message], id=id, **options)
        await shown(run, until)
        return run

    async def cancel(self, run, name):
        """Record a run as it is, and again once it has been cancelled."""
        await self.save(name, run.id)
        await run.cancel(by="recorder")
        await run.outcome()
        await self.save(f"{name}-canceled", run.id)

    async def save(self, name, id, execution=None):
        temporal = self.client.temporal
        handle = temporal.get_workflow_handle(id, run_id=execution)
        while True:  # Until the history has stood still for as long as it takes to read it twice.
            history = await handle.fetch_history()
            described = await handle.describe()
            is_told = names.JOURNAL in described.raw_info.memo.fields
            ledger = is_told and (await History(temporal, id).read()).builder.ledger
            if len((await handle.fetch_history()).events) == len(history.events):
                break
        memo = await described.memo_value(names.OUTCOME, None)
        memo = memo if memo and "format" in memo else None  # A large one is only in history.
        found = await self.client.run(id).artifacts() if memo else None
        if found:  # A client adds a conversation's messages, which no history holds.
            found = found[: len(memo["artifacts"])]
        self.recordings[name] = {
            "id": id,
            "module": self._module,
            "history": scrubbed(json.loads(history.to_json())),
            "told": outcome_of(ledger).model_dump(mode="json") if is_told else None,
            "memo": memo,
            "artifacts": found and [hashlib.sha256(a.text.encode()).hexdigest() for a in found],
        }

    async def save_tree(self, name, id):
        for depth, level in enumerate(("root", "middle", "leaf")):
            await self.save(f"{name}-{level}", id + "/relay" * depth)

    async def executions(self, id):
        """Those of a workflow that has continued as new, from its first."""
        found, get = [], partial(self.client.temporal.get_workflow_handle, id)
        execution = (await get().describe()).raw_info.first_run_id
        while execution:
            found.append(execution)
            last = (await get(run_id=execution).fetch_history()).events[-1]
            continued = last.workflow_execution_continued_as_new_event_attributes
            execution = continued.new_execution_run_id
        return found

    async def follow_up_of(self, run):
        handle = self.client.temporal.get_workflow_handle(run.id)
        return names.follow_up_id(run.id, (await handle.describe()).run_id)

    async def find(self, workflow_type):
        async def listed():
            queues = f"'{self._task_queue}', '{names.control_queue(self._task_queue)}'"
            query = f"WorkflowType = '{workflow_type}' AND TaskQueue IN ({queues})"
            return [run.id async for run in self.client.temporal.list_workflows(query)]

        return (await eventually(listed))[0]


def is_guided(outcome):
    return any(artifact.source == "guide" for artifact in outcome.artifacts)


def scrubbed(value):
    """With no stack trace. Anything else that names this machine is an error."""
    if isinstance(value, list):
        return [scrubbed(each) for each in value]
    if not isinstance(value, dict):
        return value
    texts = [text for text in value.values() if isinstance(text, str) and "stackTrace" not in value]
    if isinstance(value.get("data"), str):
        texts.append(base64.b64decode(value["data"]).decode(errors="replace"))
    for text in texts:
        own = (f"@{socket.gethostname()}", str(ROOT), sys.prefix, f"{tempfile.gettempdir()}/")
        assert not any(mark in text for mark in own), f"this names the machine: {text}"
    return {key: scrubbed(each) for key, each in value.items() if key != "stackTrace"}
