from __future__ import annotations

import inspect

from google.adk.agents import Agent, RunConfig
from google.adk.agents.run_config import ToolThreadPoolConfig
from google.adk.integrations.openai import OpenAILlm
from google.adk.plugins import ReflectAndRetryToolPlugin
from google.adk.runners import InMemoryRunner
from google.adk.tools import ToolContext
from google.genai import types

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
    tool_context.state["city"] = city
    return take_room(city)


def count(callback_context, llm_response):
    if usage := llm_response.usage_metadata:
        current_step().spend(tokens=usage.total_token_count)


def runner(tools=(book, reserve, rent), **options):
    model = OpenAILlm(model="gpt-4o")
    options |= {"tools": list(tools), "after_model_callback": count}
    agent = Agent(name="planner", model=model, **options)
    # Without the plugin, a tool that raises ends the run, and the model never hears of it.
    made = InMemoryRunner(agent=agent, app_name="trips", plugins=[ReflectAndRetryToolPlugin()])
    made.auto_create_session = True
    return made


def turn(wish):
    message = types.Content(role="user", parts=[types.Part(text=wish)])
    return {"user_id": "ann", "session_id": "one", "new_message": message}


async def answer(events):
    return [event async for event in events][-1].content.parts[0].text


@route
async def run_async(wish: str) -> str:
    return await answer(runner().run_async(**turn(wish)))


@route
def run(wish: str) -> str:
    return list(runner().run(**turn(wish)))[-1].content.parts[0].text


@route
async def thread_pool(wish: str) -> str:
    config = RunConfig(tool_thread_pool_config=ToolThreadPoolConfig())
    return await answer(runner().run_async(**turn(wish), run_config=config))


@route
async def timing_out(wish: str) -> str:
    config = RunConfig(tool_thread_pool_config=ToolThreadPoolConfig())
    with noting_its_end():
        return await answer(runner(timeout=3).run_async(**turn(wish), run_config=config))


@route
async def undecorated(wish: str) -> str:
    return await answer(runner(map(inspect.unwrap, (book, reserve, rent))).run_async(**turn(wish)))
