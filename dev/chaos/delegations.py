"""One delegation that carries out any plan, with steps that act on the bank.

Every request names the run and the path that it is for, so the other side's logs can be laid
beside the Outcome.
"""

from typing import Any, Literal
from urllib.parse import quote

from pydantic import BaseModel
from temporalio import activity

from activities.trip import put
from countermand import Reply, Saga, Undo, Work, WorkFailed, delegation, step_key

GRACE = 5
ATTEMPT = 5
"""Seconds for one attempt at a step or an undo."""


class Node(BaseModel):
    kind: Literal["hold", "letter", "task", "gather", "race", "branch", "child", "commit", "raise"]
    label: str = ""
    """`RUN/PATH`."""
    members: list["Node"] = []
    agent: str = ""
    manner: str = ""
    undo: bool = True
    """For a child, whether it is adopted."""
    on_cancel: Literal["cancel", "finish", "detach"] = "cancel"
    wait_for_clean: bool = False
    caught: bool = False


def _key(label: str, key: str) -> str:
    return quote(f"{label.replace('/', ':')}@{key}", safe="")


@activity.defn
async def hold(label: str) -> None:
    (await put(f"holds/{_key(label, step_key())}", {"amount": "1"})).raise_for_status()


@activity.defn
async def void(undo: Undo[str, None]) -> None:
    (await put(f"holds/{_key(undo.input, undo.step_key)}/void")).raise_for_status()


@activity.defn
async def write(label: str) -> None:
    (await put(f"letters/{_key(label, step_key())}")).raise_for_status()


@activity.defn
async def recall(undo: Undo[str, Reply]) -> None:
    (await put(f"letters/{_key(undo.input.split()[0], undo.step_key)}")).raise_for_status()


@delegation(grace=GRACE)
async def planned(saga: Saga, plan: Node) -> None:
    await _in_turn(saga, plan)


async def _in_turn(saga: Saga, scope: Node) -> None:
    for node in scope.members:
        if node.kind == "raise":
            raise RuntimeError("the plan says to fail here")
        try:
            await (saga.commit() if node.kind == "commit" else _work(saga, node))
        except WorkFailed:
            if not node.caught:
                raise


def _work(saga: Saga, node: Node) -> Work[Any]:
    name = node.label.rpartition("/")[2]
    match node.kind:
        case "hold":
            return saga.step(
                hold,
                node.label,
                name=name,
                undo=void,
                timeout=ATTEMPT,
                undo_timeout=ATTEMPT,
                wait_for_clean=node.wait_for_clean,
            )
        case "letter":
            return saga.step(write, node.label, name=name, irreversible=True, timeout=ATTEMPT)
        case "task":
            return saga.delegate(
                node.agent,
                f"{node.label} {node.manner}",
                name=name,
                undo=recall if node.undo else None,
                undo_timeout=ATTEMPT,
                on_cancel=node.on_cancel,
            )
        case "branch":
            return saga.branch(_in_turn, node, name=name)
        case "child":
            return saga.delegate(planned, node, name=name, adopt=node.undo)
    members = [_work(saga, member) for member in node.members]
    return saga.race(*members) if node.kind == "race" else saga.gather(*members)
