"""A caller: it starts one run, answers it, ends it, and writes down what it was told."""

import asyncio
import contextlib
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import httpx
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import WorkflowExecutionStatus, WorkflowHandle
from temporalio.service import RPCError, RPCStatusCode

from countermand import Outcome, Run, TooLate, Unavailable, UsageError
from countermand.model.names import fitted
from dev.chaos.checker.evidence import NEWER
from dev.chaos.fleet import Fleet
from dev.chaos.plans import Script, child_paths
from dev.chaos.program.delegations import planned
from dev.chaos.program.node import Node
from dev.chaos.world.world import World

T = TypeVar("T")

_STALL = 6
"""A run that reaches no other side for this long gets its ending early."""
_A2A_NOT_CANCELABLE = -32002


async def insist(call: Callable[[], Awaitable[T]]) -> T:
    """Repeat a call through outages, as a careful caller does."""
    while True:
        try:
            return await call()
        except (Unavailable, httpx.TransportError):
            pass
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND:
                raise
        await asyncio.sleep(0.5)


class Caller:
    def __init__(self, script: Script, fleet: Fleet, world: World, http: httpx.AsyncClient) -> None:
        self.id: str = script.options.get("id", "")
        self.record: dict[str, Any] = {
            "name": script.name,
            "plan": script.plan.model_dump(exclude={"kept"}),
            "ending": script.ending,
            "is_old": script.is_old,
            "resets": 0,
            "approved": False,
            "accepted": False,
            "readings": [],
            "returned": {},
            "started_by_release": [],
            "forced_at": None,
        }
        self.is_open = self.is_superseded = self._was_retried = False
        self._script = script
        self._fleet = fleet
        self._world = world
        self._http = http

    @property
    def run(self) -> Run:
        return self._fleet.client.run(self.id)

    async def attend(self, tally: Counter[str]) -> None:
        async with asyncio.TaskGroup() as tasks:
            await insist(self._start)
            self.is_open = True
            answering = tasks.create_task(self._answer_all(tally))
            settling = tasks.create_task(self._read(self.run.outcome))
            await self._await_moment(settling)
            if self._script.reset is not None:
                settling.cancel()
                self.record["readings"].clear()  # A reset opens even a closed run again.
                await insist(self._reset)
                tally["runs reset"] += self.record["resets"] > 0
                settling = tasks.create_task(self._read(self.run.outcome))
                await asyncio.wait([settling], timeout=0.5 * self._script.after)
            if (done := await insist(self._end)) is not None:
                tally[done] += 1
            await settling
            answering.cancel()
        self.is_open = False

    async def look_again(self) -> None:
        """Read the Outcome with its follow-up laid over it."""
        await self._read(self.run.show)

    async def retry(self) -> None:
        """A superseded run is first asked without force, to which no undo may yield."""
        force = self.is_superseded and self._was_retried
        self._was_retried = True
        if force and self.record["forced_at"] is None:
            self.record["forced_at"] = time.time()
        with contextlib.suppress(*[UsageError, TooLate] * (self.is_superseded and not force)):
            await self._read(partial(self.run.retry, force=force))

    async def read_children(self) -> None:
        """Note what each child delegation returned, if Temporal has it as completed."""
        for name, path in child_paths(self._script.plan).items():
            with contextlib.suppress(RPCError):
                child = self._child(path)
                if (await insist(child.describe)).status == WorkflowExecutionStatus.COMPLETED:
                    self.record["returned"][name] = await child.result()
                    if self._script.is_old and await self._began(child) < self._fleet.upgraded_at:
                        self.record["started_by_release"].append(name)

    async def _began(self, child: WorkflowHandle[Any, Any]) -> float:
        """When its parent asked for it. Temporal may have started it much later."""
        start = (await child.fetch_history()).events[0].workflow_execution_started_event_attributes
        parent = start.parent_workflow_execution
        handle = self._fleet.client.temporal.get_workflow_handle(
            parent.workflow_id, run_id=parent.run_id
        )
        asking = (await handle.fetch_history()).events[start.parent_initiated_event_id - 1]
        return asking.event_time.ToMilliseconds() / 1000

    def _child(self, path: str) -> WorkflowHandle[Any, Any]:
        """A child's id is made from its parent's, which may have been shortened."""
        id, below = self.id, ""
        for name in path.split("/"):
            below += f"/{name}"
            if name.startswith("child"):
                id, below = fitted(id + below), ""
        return self._fleet.client.temporal.get_workflow_handle(id)

    async def _read(self, read: Callable[[], Awaitable[Outcome]]) -> None:
        outcome, now, readings = await insist(read), time.time(), self.record["readings"]
        said = outcome.model_dump(mode="json")
        for part in (part for artifact in said["artifacts"] for part in artifact["parts"]):
            part["text"] = part.get("text") and part["text"][:10_000]
        if said["result"]:
            said["result"] = [name.rstrip() for name in said["result"]]
        if not readings or readings[-1]["outcome"] != said:
            readings.append({"outcome": said, "time": now})

    async def _await_moment(self, settling: asyncio.Task[None]) -> None:
        script, loop = self._script, asyncio.get_running_loop()
        reached, since = 0, loop.time()
        while reached < script.after and not settling.done() and loop.time() - since < _STALL:
            await asyncio.sleep(0.03)
            if (now := self._world.reached(script.name)) > reached:
                reached, since = now, loop.time()
        await asyncio.sleep(script.delay)

    async def _answer_all(self, tally: Counter[str]) -> None:
        script = self._script
        asks = any(n.kind == "approve" or "asks" in n.manner for n in script.plan.walk())
        while asks:
            await asyncio.sleep(2.5)
            for question in (await insist(self.run.show)).questions:
                answer = "allow" if "allow" in question.choices else "yes"
                if "approve" in question.name:
                    answer = "yes" if script.approves else "no"
                    self.record["approved"] = script.approves
                with contextlib.suppress(TooLate, UsageError, Unavailable):
                    await self.run.answer(answer, to=question.name)
                    tally["questions answered"] += 1

    async def _start(self) -> None:
        script = self._script
        if script.ending != "gateway":
            await self._fleet.client.start(planned, script.plan, **script.options)
            return
        message = {
            "messageId": script.name,
            "contextId": script.name,
            "role": "ROLE_USER",
            "parts": [{"text": script.plan.model_dump_json(exclude_defaults=True)}],
        }
        promptly = {"returnImmediately": True}
        reply = await self._a2a("SendMessage", message=message, configuration=promptly)
        self.id = reply["result"]["task"]["id"]

    async def _reset(self) -> None:
        temporal = self._fleet.client.temporal
        history = await temporal.get_workflow_handle(self.id).fetch_history()
        tasks = [
            e for e in history.events if e.HasField("workflow_task_completed_event_attributes")
        ]
        if not tasks or self.record["resets"]:
            return
        self.record["resets"] += 1
        await temporal.workflow_service.reset_workflow_execution(
            ResetWorkflowExecutionRequest(
                namespace=temporal.namespace,
                workflow_execution=WorkflowExecution(workflow_id=self.id),
                workflow_task_finish_event_id=tasks[
                    int(len(tasks) * (self._script.reset or 0))
                ].event_id,
                reason="chaos",
                request_id=str(uuid.uuid4()),
            ),
            retry=True,
        )

    async def _end(self) -> str | None:
        """Gives the name of what was done, if it was in time."""
        script, client = self._script, self._fleet.client
        handle = client.temporal.get_workflow_handle(self.id)
        try:
            match script.ending:
                case "client":
                    return self._accepted((await self.run.cancel("chaos")).answer != "too-late")
                case "gateway":
                    return self._accepted("result" in await self._a2a("CancelTask", id=self.id))
                case "signal":
                    await handle.signal("cancel", {"code": "chaos"})
                    return self._accepted(True)
                case "temporal":
                    # Temporal says OK even of a closed run, so ask whether it was recorded.
                    await handle.cancel()
                    described = (await handle.describe()).raw_description
                    return self._accepted(described.workflow_extended_info.cancel_requested)
                case "bulk":
                    await client.cancel_all("chaos", labels=script.options["labels"])
                    return "bulk cancels"
                case "supersede":
                    options: dict[str, Any] = script.options | {"id": f"after-{script.name}"}
                    first = Node(kind="hold", label=f"{script.name}:{NEWER}")
                    await client.start(planned, Node(kind="branch", members=[first]), **options)
                    self.is_superseded = True
                    return "runs superseded"
                case "cancel-child":
                    with contextlib.suppress(UsageError):  # It has not come that far.
                        await self.run.cancel("chaos", child=script.child)
                        return "children cancelled"
                case "terminate":
                    await handle.terminate("chaos")
                    return "runs terminated"
                case "terminate-child" if script.child:
                    await self._child(script.child).terminate("chaos")
                    return "children terminated"
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
        return None

    def _accepted(self, accepted: bool) -> str | None:
        self.record["accepted"] = accepted
        return "cancels accepted" if accepted else None

    async def _a2a(self, method: str, **params: object) -> dict[str, Any]:
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        reply = await self._http.post(
            self._fleet.gateway_url, json=body, headers={"A2A-Version": "1.0"}
        )
        document: dict[str, Any] = reply.json() if reply.status_code == httpx.codes.OK else {}
        too_late = document.get("error", {}).get("code") == _A2A_NOT_CANCELABLE
        if "result" not in document and not too_late:
            raise Unavailable(reply.text)
        return document
