from __future__ import annotations

import inspect

from strands import Agent, ToolContext, tool
from strands.hooks import AfterModelCallEvent, AfterToolCallEvent
from strands.models.openai import OpenAIModel

from countermand import current_step, effect
from dev.interop.effects.agents.hotel import (
    book,
    noting_its_end,
    release,
    reserve,
    route,
    take_room,
)


@effect(undo=release)
def rent(city: str, tool_context: ToolContext) -> str:
    """Rent a flat."""
    tool_context.agent.state.set("city", city)
    return take_room(city)


def count(event: AfterModelCallEvent) -> None:
    if event.stop_response:
        current_step().spend(tokens=event.stop_response.message["metadata"]["usage"]["totalTokens"])


def agent(given=lambda function: function, **options):
    tools = [tool(given(book)), tool(given(reserve)), tool(context=True)(given(rent))]
    model = OpenAIModel(model_id="gpt-4o")
    made = Agent(model=model, tools=tools, callback_handler=None, **options)
    made.hooks.add_callback(AfterModelCallEvent, count)
    return made


@route
async def invoke_async(wish: str) -> str:
    return str(await agent().invoke_async(wish)).strip()


@route
def call(wish: str) -> str:
    return str(agent()(wish)).strip()


@route
async def retrying(wish: str) -> str:
    tried = set()

    def once_more(event: AfterToolCallEvent) -> None:
        event.retry = event.result["status"] == "error" and event.tool_use["toolUseId"] not in tried
        tried.add(event.tool_use["toolUseId"])

    made = agent()
    made.hooks.add_callback(AfterToolCallEvent, once_more)
    return str(await made.invoke_async(wish)).strip()


@route
async def background(wish: str) -> str:
    return str(await agent(background_tasks={"always": ["*"]}).invoke_async(wish)).strip()


@route
async def timing_out(wish: str) -> str:
    limited = {"always": ["*"], "timeout": 3}
    with noting_its_end():
        return str(await agent(background_tasks=limited).invoke_async(wish)).strip()


@route
def background_call(wish: str) -> str:
    return str(agent(background_tasks={"always": ["*"]})(wish)).strip()


@route
async def undecorated(wish: str) -> str:
    return str(await agent(inspect.unwrap).invoke_async(wish)).strip()
