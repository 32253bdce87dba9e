"""An agent on the official SDK, which is slow to import."""

import asyncio

from a2a.helpers import new_task_from_user_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface
from starlette.applications import Starlette


class Counter(AgentExecutor):
    """Writes until it is stopped."""

    def __init__(self):
        self.written = []
        self.running = False

    async def execute(self, context, event_queue):
        await event_queue.enqueue_event(new_task_from_user_message(context.message))
        updater = TaskUpdater(event_queue, context.task_id, context.context_id)
        self.running = True
        try:
            await updater.start_work()
            while True:
                line, append = f"line {len(self.written)}\n", bool(self.written)
                await updater.add_artifact([new_text_part(line)], artifact_id="a", append=append)
                self.written.append(line)
                await asyncio.sleep(0.05)
        finally:
            self.running = False

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def app(executor):
    card = AgentCard(
        name="counter",
        capabilities=AgentCapabilities(streaming=True),
        supported_interfaces=[
            AgentInterface(url="/rpc", protocol_binding="JSONRPC", protocol_version="1.0")
        ],
    )
    handler = DefaultRequestHandler(executor, InMemoryTaskStore(), card)
    routes = [*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/rpc")]
    return Starlette(routes=routes)
