"""Agno's AgentOS, with an agent, a team and a workflow that have a db, and an agent that has none.

A scripted model stands in for an LLM. With the word `crash` it raises after its units, and with
`tool` it does them all inside one tool call.
"""

import json
import os
from dataclasses import dataclass

from agno.agent import Agent
from agno.api.settings import agno_api_settings
from agno.db.sqlite import SqliteDb
from agno.metrics import MessageMetrics
from agno.models.base import Model
from agno.models.response import ModelResponse
from agno.os import AgentOS
from agno.team import Team
from agno.workflow import Step, Workflow
from common import job, serve, work


async def grind(name: str, units: int, session: str) -> str:
    """Do some units of work."""
    return "".join([await work(name, unit, session) for unit in range(1, units + 1)])


def calling(tool, **arguments):
    function = {"name": tool, "arguments": json.dumps(arguments)}
    return ModelResponse(tool_calls=[{"id": "call-1", "type": "function", "function": function}])


@dataclass
class Scripted(Model):
    id: str = "scripted"
    leads: bool = False

    async def ainvoke_stream(self, messages, run_response, **_):
        if messages[-1].role == "tool":
            yield ModelResponse(content="done\n")
            return
        text = messages[-1].get_content_string()
        name, units, words = job(text)
        if self.leads:
            yield calling("delegate_task_to_member", member_id="member", task=text)
        elif "tool" in words:
            yield calling("grind", name=name, units=units, session=run_response.session_id)
        else:
            for unit in range(1, units + 1):
                yield ModelResponse(content=await work(name, unit, run_response.session_id))
            if "crash" in words:
                raise RuntimeError("the model crashed")
            yield ModelResponse(response_usage=MessageMetrics(total_tokens=units, cost=0.25))

    def _only_streams(self, *_, **__):
        raise NotImplementedError("the scripted model only streams")

    invoke = ainvoke = invoke_stream = _only_streams
    _parse_provider_response = _parse_provider_response_delta = _only_streams


def app(url):
    # Telemetry is off. Were any sent, it would come back here.
    agno_api_settings.api_url = url
    db = SqliteDb(db_file=os.environ["WORK_LOG"] + ".db")

    def agent(id, **more):
        return Agent(id=id, name=id, model=Scripted(), tools=[grind], telemetry=False, **more)

    team = Team(
        id="crew",
        name="crew",
        model=Scripted(leads=True),
        members=[agent("member")],
        db=db,
        telemetry=False,
    )
    steps = [Step(name="count", agent=agent("counter"))]
    workflow = Workflow(id="pipeline", name="pipeline", steps=steps, db=db, telemetry=False)
    return AgentOS(
        agents=[agent("stored", db=db), agent("forgetful")],
        teams=[team],
        workflows=[workflow],
        a2a_interface=True,
        telemetry=False,
    ).get_app()


serve(app)
