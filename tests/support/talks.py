"""A loop that gives each turn its whole conversation, as a framework does."""

import hashlib
import json
import random
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.converter import PayloadConverter

from countermand import Saga, delegation
from countermand.model import names
from countermand.settings.store import Folder, Namespace
from countermand.settings.store.segments import Segmented

as_payload = PayloadConverter.default.to_payload
_MINUTE = timedelta(minutes=1)


def message(number, size):
    return {"role": "user", "text": random.Random(str(number)).randbytes(size // 2).hex()}


def digest(messages):
    return hashlib.sha256(json.dumps(messages, sort_keys=True).encode()).hexdigest()


def expected(turns, size):
    said = [message(number, size) for number in range(turns)]
    return [digest(said[:count]) for count in range(1, turns + 1)]


@activity.defn
async def answer(messages: list) -> str:
    return digest(messages)


@activity.defn(name=names.READ_EARLIER)
async def read_earlier(turns: int) -> list:
    return [message(number, 3000) for number in range(turns)]


async def turn(saga, said, queue=None):
    async with saga.as_step("model", "answer", read_only=True):
        return await workflow.execute_activity(
            answer, said, start_to_close_timeout=_MINUTE, task_queue=queue
        )


@delegation
async def talk(saga: Saga, given: dict) -> list:
    said, answers = [], []
    for number in range(given["turns"]):
        said.append(message(number, given["size"]))
        answers.append(await turn(saga, said, given.get("on")))
    if given.get("asks"):
        await saga.ask("More?")
    return answers


@delegation
async def reply(saga: Saga, turns: int) -> str:
    said = await workflow.execute_activity(read_earlier, turns, start_to_close_timeout=_MINUTE)
    return await turn(saga, said)


@delegation
async def refer(saga: Saga, backwards: str) -> str:
    """Only a stored segment has the reference."""
    return await turn(saga, [message(0, 100_000), backwards[::-1], message(1, 100_000)])


async def segmented(fleet, folder):
    """As a process has it that has just started."""
    client = (await fleet.client()).temporal
    return Segmented(Folder(folder).used_from(Namespace(client.namespace, client.service_client)))


async def events(fleet, run):
    return (await (await fleet.handle(run)).fetch_history()).events


async def references(fleet, run):
    """What history has of the argument of each turn."""
    scheduled = [e.activity_task_scheduled_event_attributes for e in await events(fleet, run)]
    return [each.input.payloads[0] for each in scheduled if each.activity_type.name == "answer"]
