"""Delegations for whole-product tests, in a module that a worker process can serve."""

from contextlib import asynccontextmanager

from countermand import Saga, delegation
from tests.support.steps import do, recall


@delegation
async def errand(saga: Saga, messages: dict[str, str]) -> list[str]:
    """A step, and then a task for each agent that is named. All have undos."""
    await do(saga, "hold")
    tasks = [saga.delegate(name, text, name=name, undo=recall) for name, text in messages.items()]
    return [reply.text for reply in await saga.gather(*tasks)]


@delegation
async def conversation(saga: Saga, messages: list[str]) -> list[str]:
    """A task for each message, in one context."""
    context, replies = None, []
    for message in messages:
        reply = await saga.delegate("agent", message, context_id=context)
        context = reply.context_id
        replies.append(reply.text)
    return replies


@asynccontextmanager
async def doomed(fleet, settings, **agents):
    """Start a run for each agent, and kill their worker when the block ends.

    Temporal takes some seconds to give up on a worker, so several runs share one death.
    """
    for name, agent in agents.items():
        fleet.config["agents"][name] = {"a2a": agent.url, **settings.get(name, {})}
    worker = await fleet.spawn(__name__, "tests.support.soon_missed")
    yield {name: await fleet.start("errand", {name: name}, grace=3) for name in agents}
    worker.kill()
    await worker.wait()


def text_of(outcome):
    return "".join(artifact.text for artifact in outcome.artifacts)
