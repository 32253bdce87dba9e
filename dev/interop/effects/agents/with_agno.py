from __future__ import annotations

import asyncio
import inspect
import os

from agno.agent import Agent, RunEvent
from agno.models.openai import OpenAIChat
from agno.run import RunContext
from agno.tools import tool

from countermand import current_step, effect
from dev.interop.effects.agents.hotel import book, release, reserve, route, take_room


@effect(undo=release)
def rent(run_context: RunContext, city: str) -> str:
    """Rent a flat."""
    run_context.session_state["city"] = city
    return take_room(city)


def agent(*tools, **options):
    options |= {"tools": list(tools or (book, reserve, rent)), "session_state": {}}
    return Agent(model=OpenAIChat(id="gpt-4o"), telemetry=False, **options)


@route
async def arun(wish: str) -> str:
    async for event in agent().arun(wish, stream=True, stream_events=True):
        if event.event == RunEvent.model_request_completed:
            current_step().spend(tokens=event.total_tokens)
    return event.content


@route
async def arun_whole(wish: str) -> str:
    return (await agent().arun(wish)).content


@route
def run(wish: str) -> str:
    """Agno refuses an async tool here."""
    return agent(reserve, rent).run(wish).content


@route
async def run_in_a_thread(wish: str) -> str:
    return (await asyncio.to_thread(agent(reserve, rent).run, wish)).content


@route
async def retrying(wish: str) -> str:
    return (await agent(retries=1, delay_between_retries=0).arun(wish)).content


@route
async def cached(wish: str) -> str:
    caching = tool(cache_results=True, cache_dir=f"{os.environ['HOTEL']}.cache")
    return (await agent(caching(book), caching(reserve), rent).arun(wish)).content


@route
async def undecorated(wish: str) -> str:
    return (await agent(*map(inspect.unwrap, (book, reserve, rent))).arun(wish)).content
