"""One delegation that carries out any plan. Its result names the effects that it means to keep."""

import asyncio
import os
import uuid
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ChildWorkflowError, is_cancelled_exception

from countermand import Saga, Work, WorkFailed, delegation
from dev.chaos.program.node import FRAMEWORKS, Node
from dev.chaos.program.steps import (
    ATTEMPT,
    command,
    hold,
    post,
    recall,
    retract,
    thread,
    turn,
    void,
    work,
    write,
)

GRACE = 5
THREAD_TIMEOUT = 1
_DOES_NOT_REPLAY = "DOES_NOT_REPLAY" in os.environ
_LIMIT = timedelta(seconds=ATTEMPT)
_ONCE, _THRICE = RetryPolicy(maximum_attempts=1), RetryPolicy(maximum_attempts=3)
_RAW = ("activity", "local-activity", "workflow")
_MCP = ("tools", "old-era", "new-era")
_FAILURES = (WorkFailed, ActivityError, ChildWorkflowError)

Kept = list[str]
AGENTS: dict[str, Callable[[Saga, Node], Awaitable[Kept]]] = {}
"""By kind. Each is added by its own module, which the gateway and 0.2.0 do not import."""


@delegation(grace=GRACE)
async def planned(saga: Saga, plan: Node) -> Kept:
    if _DOES_NOT_REPLAY and workflow.unsafe.is_replaying():
        await workflow.sleep(1)
    return await _in_turn(saga, plan)


@workflow.defn
class Plain:
    @workflow.run
    async def run(self, node: Node) -> None:
        await workflow.execute_activity(
            work,
            node,
            start_to_close_timeout=_LIMIT,
            retry_policy=_THRICE,
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )


async def _in_turn(saga: Saga, scope: Node) -> Kept:
    kept = list(scope.kept)
    for index, node in enumerate(scope.members):
        match node.kind:
            case "raise":
                raise RuntimeError("the plan says to fail here")
            case "commit":
                await saga.commit()
            case "approve":
                await saga.approve("Go on?", name=node.name)
            case "forgotten-approve":
                saga.approve("Go on?", name=node.name)  # type: ignore[unused-coroutine]
            case "continue":
                rest = {"members": scope.members[index + 1 :], "kept": kept}
                await saga.continue_as_new(scope.model_copy(update=rest))
            case _:
                kept += await _perform(saga, node)
    return kept


async def _perform(saga: Saga, node: Node) -> Kept:
    try:
        if node.kind in (*_RAW, "tool"):
            return await _raw(saga, node)
        return _kept(node, await _work(saga, node))
    except _FAILURES as error:
        if not node.caught or is_cancelled_exception(error):
            raise
        return []


def _kept(node: Node, result: Any) -> Kept:
    """Of a race or a quorum, only what its winners did."""
    match node.kind:
        case kind if kind in AGENTS:
            return list(result)
        case "gather":
            return [
                name for pair in zip(node.members, result, strict=True) for name in _kept(*pair)
            ]
        case "quorum":
            winners = [member for member in node.members if member.name in result]
            return [name for member in winners for name in _kept(member, result[member.name])]
        case "race":
            return _kept(*next((m, result) for m in node.members if _gave(m, result)))
        case "branch" | "child" | "loop" | "tool":
            return list(result)
    return [node.name] if node.kind.endswith("hold") or (node.kind == "task" and node.undo) else []


def _gave(member: Node, result: Any) -> bool:
    """A race gives only its winner's result: a scope's list, a step's label or a task's Reply."""
    if member.kind in ("branch", "child", "loop", "tool", *AGENTS):
        return isinstance(result, list)
    if isinstance(result, str):
        return result.rstrip() == member.label
    return member.kind == "task" and getattr(result, "name", None) == member.name


def _argument(node: Node) -> Node:
    ref = uuid.uuid4().hex[:8] if node.varies else node.ref
    return node.model_copy(update={"ref": ref, "padding": " " * node.ballast})


def _work(saga: Saga, node: Node) -> Work[Any]:
    name, node = node.name, _argument(node)
    tries = 1 if node.kind == "balky-hold" else 5
    undoing: dict[str, Any] = {"undo_timeout": ATTEMPT, "undo_attempts": tries}
    # The release before this one runs plans too, so an option is named only where a plan has it.
    options: dict[str, Any] = {node.order: True} if node.order else {}
    options |= node.model_dump(include={"adopt", "read_only"}, exclude_defaults=True)
    match node.kind:
        case "hold" | "bulky-hold" | "declined-hold" | "balky-hold":
            return saga.step(
                hold, node, name=name, undo=void, timeout=ATTEMPT, **undoing, **options
            )
        case "late-hold":
            return saga.step(post, node, name=name, undo=retract, timeout=THREAD_TIMEOUT, **undoing)
        case "letter":
            return saga.step(write, node, name=name, irreversible=True, timeout=ATTEMPT)
        case "turn":
            options |= {"on_cancel": "interrupt", "timeout": 2 * ATTEMPT}
            return saga.step(turn, node, name=name, **options)
        case "thread":
            return saga.step(thread, node, name=name, timeout=THREAD_TIMEOUT, retry_policy=_ONCE)
        case "command":
            return saga.step(command, node, name=name, timeout=ATTEMPT)
        case "task":
            text = f"{node.mark} {node.manner}"
            message: Any = {"tool": "work", "arguments": {"order": text}}
            undo: Any = message | {"tool": "release"} if node.undo_is_a_call else recall
            return saga.delegate(
                node.agent,
                message if node.agent in _MCP else text,
                name=name,
                undo=undo if node.undo else None,
                undo_timeout=ATTEMPT * (3 if node.undo_is_a_call else 1),  # That takes a run.
                on_cancel=node.on_cancel,
            )
        case "child":
            return saga.delegate(planned, node, name=name, **options)
        case "branch":
            return saga.branch(_in_turn, node, name=name)
        case "loop":
            return saga.branch(_loop, node, name=name)
        case kind if kind == "agent" or kind in FRAMEWORKS:
            return saga.branch(AGENTS[kind], node, name=name)
        case "gather":
            return saga.gather(*(_work(saga, member) for member in node.members), limit=node.limit)
        case "race":
            return saga.race(*(_work(saga, member) for member in node.members))
        case "quorum":
            return saga.quorum(2, *(_work(saga, member) for member in node.members))
    return saga.branch(_raw, node, name=name)


async def _loop(saga: Saga, loop: Node) -> Kept:
    """A model in a loop. The members of each turn are the tools that it then calls."""
    kept: Kept = []
    for each in loop.members:
        await _work(saga, each)
        results = await asyncio.gather(*(_perform(saga, call) for call in each.members))
        kept += [name for result in results for name in result]
    return kept


async def _raw(saga: Saga, node: Node) -> Kept:
    """One of Temporal's own calls. A tool is made a step, as an agent framework's would be."""
    options: dict[str, Any] = {"start_to_close_timeout": _LIMIT, "retry_policy": _THRICE}
    call: Awaitable[Any]
    match node.kind:
        case "tool":
            node = _argument(node)
            with saga.as_step(node.name, undo=void, input=node, undo_timeout=ATTEMPT):
                await workflow.execute_activity(hold, node, **options)
            return [node.name]
        case "activity":
            call = workflow.start_activity(work, node, **options)
        case "local-activity":
            call = workflow.start_local_activity(work, node, **options)
        case _:
            call = await workflow.start_child_workflow(Plain.run, node)
    if node.awaited:
        await call
    return []
