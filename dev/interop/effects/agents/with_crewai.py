import inspect

from crewai import LLM, Agent, Crew, Task
from crewai.events import LLMCallCompletedEvent, crewai_event_bus
from crewai.tools import BaseTool, tool

from countermand import current_step, effect
from dev.interop.effects.agents.hotel import (
    book,
    noting_its_end,
    release,
    reserve,
    route,
    take_room,
)


class Rent(BaseTool):
    """CrewAI passes a tool no context. A tool that needs one is a class."""

    name: str = "rent"
    description: str = "Rent a flat."

    @effect(undo=release)
    def _run(self, city: str) -> str:
        return take_room(city)


class PlainRent(Rent):
    _run = inspect.unwrap(Rent._run)


@crewai_event_bus.on(LLMCallCompletedEvent)
def count(source, event):
    current_step().spend(tokens=event.usage["total_tokens"])


def agent(tools=None, **options):
    tools = tools or [tool(book), tool(reserve), Rent()]
    who = {"role": "Planner", "goal": "Plan trips", "backstory": "You travel."}
    return Agent(**who, llm=LLM(model="openai/gpt-4o"), tools=tools, **options)


def crew(wish, planner, cache=False, **options):
    task = Task(description=wish, expected_output="A plan", agent=planner, **options)
    return Crew(agents=[planner], tasks=[task], cache=cache, tracing=False)


@route
async def akickoff(wish: str) -> str:
    return (await crew(wish, agent()).akickoff()).raw


@route
def kickoff(wish: str) -> str:
    return crew(wish, agent()).kickoff().raw


@route
async def kickoff_async(wish: str) -> str:
    return (await crew(wish, agent()).kickoff_async()).raw


@route
async def agent_alone(wish: str) -> str:
    return (await agent().kickoff_async(wish)).raw


@route
def time_limited(wish: str) -> str:
    return crew(wish, agent(max_execution_time=300)).kickoff().raw


@route
async def timing_out(wish: str) -> str:
    with noting_its_end():
        return (await crew(wish, agent(max_execution_time=5)).kickoff_async()).raw


@route
async def not_retrying(wish: str) -> str:
    return (await crew(wish, agent(max_retry_limit=0)).akickoff()).raw


@route
async def async_task(wish: str) -> str:
    return (await crew(wish, agent(), async_execution=True).akickoff()).raw


@route
def task_in_a_thread(wish: str) -> str:
    return crew(wish, agent(), async_execution=True).kickoff().raw


@route
async def cached(wish: str) -> str:
    return (await crew(wish, agent(), cache=True).akickoff()).raw


@route
async def undecorated(wish: str) -> str:
    tools = [tool(inspect.unwrap(book)), tool(inspect.unwrap(reserve)), PlainRent()]
    return (await crew(wish, agent(tools)).akickoff()).raw
