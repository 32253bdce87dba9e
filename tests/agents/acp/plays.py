"""Delegations for the tests that go through a real worker."""

from pathlib import Path

from pydantic import BaseModel
from temporalio import activity

from countermand import Saga, Undo, delegation
from tests.support.steps import ask, do


@delegation
async def errand(saga: Saga, message: str) -> str:
    await do(saga, "book")
    reply = await saga.delegate("agent", message, name="helper")
    return f"got {len(reply.text)}"


@delegation
async def approval(saga: Saga, how: str) -> str:
    await do(saga, "book")
    if how == "committed":
        await saga.commit()
    await saga.approve("Pay?")
    await do(saga, "pay")
    return "paid"


@delegation
async def interview(saga: Saga) -> str:
    _, name = await saga.gather(ask(saga, "wait"), saga.branch(_name, name="desk"))
    return f"hello {name}"


async def _name(saga: Saga) -> str:
    return await saga.ask("Your name?")


class Sum(BaseModel):
    terms: list[int]


@delegation
async def total(saga: Saga, sum_: Sum) -> dict[str, int]:
    await do(saga, "add")
    saga.progress("adding")
    saga.emit("terms", sum_.terms)
    return {"total": sum(sum_.terms)}


class Job(BaseModel):
    folder: Path
    pin: bool = False


@activity.defn
async def prepare(job: Job) -> None:
    (job.folder / "prepared").touch()


@activity.defn
async def tidy(undo: Undo[Job, None]) -> None:
    """Writes down which of the agent's processes were alive when it ran."""
    from countermand.testing import SimulatedACPAgent

    alive = SimulatedACPAgent(undo.input.folder / "coder.log").alive()
    with (undo.input.folder / "tidied").open("a") as file:
        print(alive, file=file)


@delegation
async def coding(saga: Saga, job: Job) -> str:
    host = await saga.host() if job.pin else None
    await saga.step(prepare, job, undo=tidy, wait_for_clean=True, host=host)
    reply = await saga.delegate("coder", "Fix it.", cwd=str(job.folder), host=host)
    return reply.text


@delegation
async def contest(saga: Saga) -> str:
    reply = await saga.race(saga.delegate("coder", "Fix it."), ask(saga, "wait"))
    return reply.name
