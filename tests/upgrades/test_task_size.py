"""The size of its commands decides where a workflow task ends, so a replay must count as before."""

from temporalio import workflow
from temporalio.converter import DataConverter

from countermand.model.calls import Call
from countermand.model.messages import Batch, Job
from countermand.model.values import Session
from countermand.saga import payloads
from countermand.saga import sends as agent_dispatch


def test_a_calls_session_does_not_count_towards_its_workflow_task(monkeypatch):
    converter = DataConverter.default.payload_converter
    monkeypatch.setattr(workflow, "payload_converter", lambda: converter)

    def cost(**fields):
        calls = [Call(key=f"key-{n}", agent="files", **fields) for n in range(100)]
        jobs = [Job(action="start", call=call) for call in calls]
        return agent_dispatch._cost(payloads.pack(Batch(jobs=jobs).plain()), jobs)

    assert cost(has_undo=True, session=Session(id="é"), session_use="join") == cost()
