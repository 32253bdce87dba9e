"""A caller: it starts one run, answers it, ends it, and writes down what it was told.

Each later undo or resume opens a stage of the record, which has readings of its own.
"""

import asyncio
import contextlib
import itertools
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from random import Random
from typing import Any, TypeVar

import httpx
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import WorkflowExecutionStatus, WorkflowHandle
from temporalio.service import RPCError, RPCStatusCode

from countermand import CountermandError, Outcome, Run, TooLate, Unavailable, UsageError
from countermand.model.names import fitted
from countermand.model.outcome import walk
from dev.chaos.checker.evidence import ALL, INHERITED, NEWER
from dev.chaos.fleet import Fleet
from dev.chaos.plans import Script, Sequel, child_paths
from dev.chaos.program.delegations import planned
from dev.chaos.program.node import Node
from dev.chaos.world.world import World

T = TypeVar("T")

_STALL = 6
"""A run that reaches no other side for this long gets its ending early."""
_TO_GET_CLEAN = 8
"""Seconds that a follow-up gets before a caller gives up its sequel."""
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


def _nodes_at(paths: list[str]) -> list[str]:
    return [path.rpartition("/")[2] for path in paths]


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
            "lost_files": False,
            "stages": [],
        }
        self._stage = self.record
        self._stages_by_id: list[tuple[str, dict[str, Any]]] = []
        self._keep: bool | list[str] = False
        self._dice = Random(script.name)
        self.is_open = self.is_superseded = self._was_retried = False
        self._script = script
        self._fleet = fleet
        self._world = world
        self._http = http

    @property
    def run(self) -> Run:
        return self._fleet.client.run(self.id)

    @property
    def readings(self) -> list[dict[str, Any]]:
        """Those of the latest stage."""
        return self._stage["readings"]  # type: ignore[no-any-return]

    @property
    def can_lose_files(self) -> bool:
        """A sequel would only be refused."""
        is_unclean = bool(self.readings) and not self.readings[-1]["outcome"]["clean"]
        return (self.is_open or is_unclean) and self._script.sequel is None

    async def attend(self, tally: Counter[str]) -> None:
        async with asyncio.TaskGroup() as tasks:
            await insist(self._start)
            self.is_open = True
            answering = tasks.create_task(self._answer_all(tally))
            rescuing = tasks.create_task(self._rescue())
            settling = tasks.create_task(self._read(self.run.outcome))
            self._stages_by_id.append((self.id, self.record))
            await self._await_moment(settling, self._script.after)
            if self._script.reset is not None:
                settling.cancel()
                self.record["readings"].clear()  # A reset opens even a closed run again.
                await insist(self._reset)
                tally["runs reset"] += self.record["resets"] > 0
                settling = tasks.create_task(self._read(self.run.outcome))
                await asyncio.wait([settling], timeout=0.5 * self._script.after)
            if (sequel := self._script.sequel) and self._script.ending == "client":
                await self._choose_what_to_keep(sequel, tally)
            if (done := await insist(self._end)) is not None:
                tally[done] += 1
            await settling
            if sequel:
                await self._go_on(sequel, tally)
            answering.cancel()
            rescuing.cancel()
        self.is_open = False

    async def _rescue(self) -> None:
        while True:
            await asyncio.sleep(3)
            await self._wind_down_if_stranded()

    async def _wind_down_if_stranded(self) -> None:
        """As an operator must, since no worker can replay a run whose history lacks a file."""
        if not self.record["lost_files"]:
            return
        for id in (await insist(self.run.show)).stranded or ():
            with contextlib.suppress(CountermandError, RPCError, TimeoutError):
                await asyncio.wait_for(self._fleet.client.run(id).wind_down(), 2)

    async def _choose_what_to_keep(self, sequel: Sequel, tally: Counter[str]) -> None:
        self._keep = sequel.keep == "all"
        if sequel.keep != "nothing":
            outcome = await insist(self.run.show)
            self._keep = self._keep or self._some_of(outcome) or True
            self._stage["kept"] = [ALL] if self._keep is True else _nodes_at(self._keep)
            self._stage["stood"] = [step.name for step in outcome.steps if step.effect == "kept"]
            tally["cancels that keep"] += 1

    def _some_of(self, outcome: Outcome) -> list[str]:
        """The paths of one or two nodes that have started. A turn's members are not below it."""
        nodes = {n.name for n in self._script.plan.walk() if n.kind != "turn"}
        paths = [
            path
            for path, item in walk(outcome)
            if item.name in nodes and item.effect != "none" and INHERITED not in path
        ]
        return self._dice.sample(paths, min(len(paths), self._dice.randint(1, 2)))

    async def _go_on(self, sequel: Sequel, tally: Counter[str]) -> None:
        if not (outcome := await self._once_clean()):
            return
        rivals, paths = [], self._some_of(outcome) if sequel.undo == "part" else []
        can_resume = sequel.resumes and outcome.state != "completed"
        if sequel.undo != "nothing" and sequel.undoing == "against a resume" and can_resume:
            rivals.append(paths)
        elif sequel.undo != "nothing":
            await self._undo(paths, sequel.undoing, tally)
        for left in reversed(range(sequel.resumes if can_resume else 0)):
            plan = None if left else sequel.changed
            if not (await self._once_clean() and await self._resume(plan, rivals, tally)):
                return
            rivals.clear()
            settling = asyncio.ensure_future(self._read(self.run.outcome))
            if left:
                more = self._dice.randint(0, 2)
                await self._await_moment(settling, self._world.reached(self._script.name) + more)
                await self._choose_what_to_keep(sequel, tally)
                await insist(self._cancel)
            await settling
            tally["resumed runs completed"] += self.readings[-1]["outcome"]["state"] == "completed"
        if can_resume and sequel.undoes_last and await self._once_clean():
            await self._undo([], "once", tally)

    async def _once_clean(self) -> Outcome | None:
        for _ in range(_TO_GET_CLEAN):
            if (outcome := await self._read(self.run.show)).clean:
                return outcome
            await asyncio.sleep(1)
        return None

    def _open_stage(self, began: float, **fields: Any) -> None:
        carried = {name: self._stage.get(name, ()) for name in ("kept", "stood")}
        self._stage = {"began": began, "readings": [], "accepted": False, **carried, **fields}
        self.record["stages"].append(self._stage)

    async def _try_undo(self, run: Run, paths: list[str], delay: float = 0) -> bool:
        await asyncio.sleep(delay)
        with contextlib.suppress(UsageError):
            return bool(await insist(partial(run.undo, *paths)))
        return False

    async def _undo(self, paths: list[str], how: str, tally: Counter[str]) -> None:
        self._open_stage(time.time())
        undo = partial(self._try_undo, self.run, paths)
        answers = await asyncio.gather(*(undo() for _ in range(1 + (how == "two at once"))))
        answers += [await undo()] if how == "twice" else []
        outcome = await self._read(self.run.show)
        # A repeat after an outage is refused if the first try got through and an undo failed.
        if any(answers) or any(each.verb == "undo" for each in outcome.decisions or ()):
            self._stage["undone"] = _nodes_at(paths) or [ALL]
            tally["later undos"] += 1

    async def _resume(
        self, plan: Node | None, rivals: list[list[str]], tally: Counter[str]
    ) -> bool:
        """Each rival is the paths of an undo that races it."""
        old, began = self.run, time.time()
        self._open_stage(began, undone=self._stage.get("undone", ()))
        async with asyncio.TaskGroup() as tasks:
            for paths in rivals:
                tasks.create_task(self._try_undo(old, paths, self._dice.choice([0, 0, 0.1, 0.5])))
                tally["undos raced against a resume"] += 1
            try:
                self.id = (await insist(partial(old.resume, *filter(None, [plan])))).id
            except UsageError:
                tally["resumes refused"] += 1
        if self.id == old.id:
            if any(each.verb == "undo" for each in (await insist(old.show)).decisions or ()):
                for paths in rivals:
                    self._stage["undone"] = _nodes_at(paths) or [ALL]
            await self._read(old.show)
            return False
        self._stage.update(is_resumed=True, kept=(), stood=(), undone=(), returned={})
        self._stages_by_id.append((self.id, self._stage))
        tally["runs resumed"] += 1
        return True

    async def look_again(self) -> None:
        """Read the Outcome with its follow-up laid over it."""
        await self._wind_down_if_stranded()
        await self._read(self.run.show)

    async def retry(self) -> None:
        """A superseded run is first asked without force, to which no undo may yield."""
        await self._wind_down_if_stranded()
        force = self.is_superseded and self._was_retried
        self._was_retried = True
        if force and self.record["forced_at"] is None:
            self.record["forced_at"] = time.time()
        with contextlib.suppress(*[UsageError, TooLate] * (self.is_superseded and not force)):
            await self._read(partial(self.run.retry, force=force))

    async def read_children(self) -> None:
        """Note what each child delegation returned, if Temporal has it as completed."""
        children = child_paths(self._script.plan).items()
        for (id, stage), (name, path) in itertools.product(self._stages_by_id, children):
            with contextlib.suppress(RPCError):
                child = self._child(id, path)
                if (await insist(child.describe)).status == WorkflowExecutionStatus.COMPLETED:
                    stage["returned"][name] = await child.result()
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

    def _child(self, id: str, path: str) -> WorkflowHandle[Any, Any]:
        """A child's id is made from its parent's, which may have been shortened."""
        below = ""
        for name in path.split("/"):
            below += f"/{name}"
            if name.startswith("child"):
                id, below = fitted(id + below), ""
        return self._fleet.client.temporal.get_workflow_handle(id)

    async def _read(self, read: Callable[[], Awaitable[Outcome]]) -> Outcome:
        outcome, now, readings = await insist(read), time.time(), self.readings
        said = outcome.model_dump(mode="json")
        for part in (part for artifact in said["artifacts"] for part in artifact["parts"]):
            part["text"] = part.get("text") and part["text"][:10_000]
        if said["result"]:
            said["result"] = [name.rstrip() for name in said["result"]]
        if not readings or readings[-1]["outcome"] != said:
            readings.append({"outcome": said, "time": now})
        return outcome

    async def _await_moment(self, settling: asyncio.Task[Outcome], after: int) -> None:
        script, loop = self._script, asyncio.get_running_loop()
        reached, since = 0, loop.time()
        while reached < after and not settling.done() and loop.time() - since < _STALL:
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
                    return await self._cancel()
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
                    await self._child(self.id, script.child).terminate("chaos")
                    return "children terminated"
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
        return None

    async def _cancel(self) -> str | None:
        try:
            receipt = await self.run.cancel("chaos", keep=self._keep)
        except UsageError:
            if not isinstance(self._keep, list):
                raise
            # What it names was still queued.
            self._keep, self._stage["kept"], self._stage["stood"] = True, [ALL], ()
            return await self._cancel()
        return self._accepted(receipt.answer != "too-late")

    def _accepted(self, accepted: bool) -> str | None:
        self._stage["accepted"] = accepted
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
