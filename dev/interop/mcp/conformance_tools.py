"""Delegations that stand for the tools which the official conformance suite calls."""

import asyncio

from pydantic import BaseModel

from countermand import Saga, delegation


class Computation(BaseModel):
    seconds: float = 0
    label: str = ""


@delegation
async def greet(saga: Saga, name: str) -> str:
    return f"Hello, {name}!"


@delegation
async def slow_compute(saga: Saga, job: Computation) -> str:
    await asyncio.sleep(job.seconds)
    return job.label


@delegation
async def failing_job(saga: Saga) -> None:
    await asyncio.sleep(2)
    raise ValueError("the job failed")


@delegation
async def confirm_delete(saga: Saga, filename: str = "") -> str:
    await asyncio.sleep(2)
    await saga.approve(f"Delete {filename}?")
    return "deleted"


@delegation(name="test_simple_text")
async def text(saga: Saga) -> str:
    return "some text"


@delegation(name="test_error_handling")
async def fail(saga: Saga) -> None:
    raise ValueError("it went wrong")


@delegation(name="test_tool_with_progress")
async def count(saga: Saga) -> None:
    for done in (0, 50, 100):
        saga.progress(f"{done}%")
        await asyncio.sleep(0.5)


async def ask(saga: Saga) -> None:
    await saga.approve("Go on?")


_ASKING = ["elicitation", "request_state", "tampered_state"]
TOOLS = [
    *(greet, slow_compute, failing_job, confirm_delete, text, fail, count),
    *(delegation(name=f"test_input_required_result_{each}")(ask) for each in _ASKING),
]
