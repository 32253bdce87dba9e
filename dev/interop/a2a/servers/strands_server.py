"""Strands' A2A server, with its default streaming and an agent for each context."""

from common import job, serve, work
from strands import Agent
from strands.models import Model
from strands.multiagent.a2a import A2AServer


class Scripted(Model):
    def __init__(self, context):
        self.context = context

    async def stream(self, messages, *_, **__):
        name, units, _ = job(messages[-1]["content"][0]["text"])
        yield {"messageStart": {"role": "assistant"}}
        for unit in range(1, units + 1):
            yield {"contentBlockDelta": {"delta": {"text": await work(name, unit, self.context)}}}
        yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "end_turn"}}

    def get_config(self):
        return {}

    def _only_streams(self, *_, **__):
        raise NotImplementedError("the scripted model only streams")

    update_config = structured_output = _only_streams


def agent(context):
    return Agent(Scripted(context), name="counter", description="Counts.", callback_handler=None)


serve(lambda url: A2AServer(agent_factory=agent, http_url=url).to_starlette_app())
