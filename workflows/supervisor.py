"""A model in a loop plans a trip, with two agents and two tools that can be undone."""

import asyncio

from pydantic import BaseModel, ValidationError

from activities.supervisor import Conversation, Json, Reservation, model, reserve_car, reserve_table
from compensations.supervisor import release_deposit
from compensations.trip import release_room, release_seat
from countermand import Budget, Messages, Saga, WorkFailed, delegation


class Request(BaseModel):
    message: str


AGENTS = {"airline": release_seat, "hotel": release_room}
STEPS = {"reserve_car": reserve_car, "reserve_table": reserve_table}


def tool(name: str, description: str | None, takes: type[BaseModel]) -> Json:
    function = {"name": name, "description": description, "parameters": takes.model_json_schema()}
    return {"type": "function", "function": function}


TOOLS = [tool(name, f"Ask the {name}'s agent to book something.", Request) for name in AGENTS]
TOOLS += [tool(name, step.__doc__, Reservation) for name, step in STEPS.items()]


@delegation(deadline="1h", budget=Budget(tokens=100_000))
async def supervisor(saga: Saga, wish: str) -> str:
    """Plan a trip, and book all of it."""
    messages: list[Json] = [
        {"role": "system", "content": "Book the trip with your tools, then describe it in full."},
        {"role": "user", "content": wish},
    ]
    with Messages("chat-completions", messages) as record:
        while True:
            conversation = Conversation(messages=messages, tools=TOOLS)
            turn = await saga.step(
                model, conversation, on_cancel="interrupt", read_only=True, timeout="5m"
            )
            record.add([turn])
            if "tool_calls" not in turn:
                return str(turn["content"])
            answers = await asyncio.gather(*(answer(saga, call) for call in turn["tool_calls"]))
            record.add(answers)
            messages += [turn, *answers]


async def answer(saga: Saga, call: Json) -> Json:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    with Messages.call(call["id"], name, arguments) as made:
        made.result = await perform(saga, name, arguments)
    return {"role": "tool", "tool_call_id": call["id"], "content": made.result}


async def perform(saga: Saga, name: str, arguments: str) -> str:
    """Work that fails has been undone by the time that the model hears of it."""
    try:
        if name in AGENTS:
            message = Request.model_validate_json(arguments).message
            text = (await saga.delegate(name, message, undo=AGENTS[name])).text
        elif name in STEPS:
            reservation = Reservation.model_validate_json(arguments)
            text = await saga.step(STEPS[name], reservation, undo=release_deposit)
        else:
            text = f"Error: there is no tool called {name}"
    except (ValidationError, WorkFailed) as error:
        text = f"Error: {error}"
    return text
