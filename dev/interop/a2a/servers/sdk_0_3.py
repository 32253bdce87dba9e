"""An agent on a2a-sdk 0.3. With the word `slow` it does three more units after a cancel."""

import asyncio

from a2a.server.agent_execution import AgentExecutor
from a2a.server.apps import A2AStarletteApplication
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, Part, TextPart
from a2a.utils import new_task
from common import job, serve, work


class Executor(AgentExecutor):
    def __init__(self):
        self.winding_down = {}

    async def execute(self, context, event_queue):
        name, units, words = job(context.get_user_input())
        if context.current_task is None:
            await event_queue.enqueue_event(new_task(context.message))
        asked, ready = asyncio.Event(), asyncio.Event()
        if "slow" in words:
            self.winding_down[context.task_id] = asked, ready
        updater = TaskUpdater(event_queue, context.task_id, context.context_id)
        await updater.start_work()
        left = 3
        for unit in range(1, units + 1):
            part = Part(TextPart(text=await work(name, unit, context.context_id)))
            await updater.add_artifact([part], artifact_id=name, name=name, append=unit > 1)
            left -= asked.is_set()
            if not left:
                ready.set()
                await asyncio.Future()
        if "ask" in words:
            question = updater.new_agent_message([Part(TextPart(text="More?"))])
            await updater.requires_input(question, final=True)
        else:
            await updater.complete()

    async def cancel(self, context, event_queue):
        if context.task_id in self.winding_down:
            asked, ready = self.winding_down[context.task_id]
            asked.set()
            await ready.wait()
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def app(url):
    card = AgentCard(
        name="worker",
        description="Counts.",
        version="1",
        url=url,
        capabilities=AgentCapabilities(streaming=True),
        default_input_modes=["text"],
        default_output_modes=["text"],
        skills=[],
    )
    handler = DefaultRequestHandler(Executor(), InMemoryTaskStore())
    return A2AStarletteApplication(card, handler).build()


serve(app)
