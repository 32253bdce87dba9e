"""The public adapter API, beginning with the adapter in its manual."""

import asyncio
import re
import threading
from typing import ClassVar

import pytest
from pydantic import BaseModel, SecretStr

from countermand import ConfigError, Saga, delegation
from countermand.adapters import Adapter, Task
from countermand.testing import Behaviour, check_adapter
from tests.agents.job_service import JobService
from tests.support.fleet import ROOT, eventually, shown, stops
from tests.support.steps import recall

SOURCE = re.search(
    r"```python\n(.*?)```", (ROOT / "docs/guides/adapters.md").read_text(), re.DOTALL
)[1]
exec(SOURCE, manual := {"__name__": "jobs"})
UNBLOCKED = threading.Event()


@pytest.fixture
async def service(fleet):
    async with JobService() as service:
        fleet.config["agents"]["batch"] = {"jobs": {"url": service.url}}
        yield service


@delegation
async def submit(saga: Saga, messages: dict[str, str]) -> list[str]:
    work = [saga.delegate(name, text, undo=recall) for name, text in messages.items()]
    return [reply.text for reply in await saga.gather(*work)]


@pytest.mark.heavy
async def test_the_manuals_adapter_works_from_an_installed_package(fleet, service, tmp_path):
    assert len(SOURCE.splitlines()) < 40
    (tmp_path / "acme_jobs.py").write_text(SOURCE)
    (info := tmp_path / "acme_jobs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme-jobs\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[countermand.adapters]\njobs = acme_jobs:Jobs\n")
    job = '{"calls": [{"agent": "batch", "message": "quick"}]}'
    done = await fleet.cli(
        "run", "fanout", "--input", job, "--json", env={"PYTHONPATH": str(tmp_path)}
    )
    assert done.json["result"]["batch"]["text"] == "so far"
    assert done.json["children"][0]["kind"] == "jobs"


async def test_only_a_read_can_confirm_a_stop(fleet, service, book):
    await fleet.serve(submit, manual["Jobs"])
    graces = {"long": 30, "deaf": 1}
    runs = [await fleet.start(submit, {"batch": text}, grace=graces[text]) for text in graces]
    for run in runs:
        await shown(run, lambda outcome: outcome.artifacts)
        await run.cancel()
    stopped, deaf = [await run.outcome() for run in runs]
    assert (stopped.clean, stops(stopped)) == (True, {"batch": "confirmed"})
    assert (stopped.artifacts[0].text, stopped.artifacts[0].complete) == ("so far", False)
    assert (deaf.clean, stops(deaf), book.log) == (False, {"batch": "unconfirmed"}, ["-long"])
    [job] = [job for job in service.jobs.values() if service.is_working(job["id"])]
    job["status"] = "done"
    await shown(runs[1], lambda outcome: outcome.clean)


class Faulty(Adapter):
    kind = "faulty"

    class Settings(BaseModel):
        fault: str
        token: SecretStr = SecretStr("a-secret-token")

    async def act(self, method, result):
        match self.settings.fault.removeprefix(f"{method} "):
            case "raises":
                raise RuntimeError(f"no luck with {self.settings.token.get_secret_value()}")
            case "exits":
                raise SystemExit
            case "hangs":
                await asyncio.Future()
            case "blocks":
                UNBLOCKED.wait(60)
            case "babbles":
                return {"state": "canceled"}
        return result

    async def start(self, request):
        return await self.act("start", "id")

    async def read(self, task_id):
        return await self.act("read", Task(state="working"))

    async def cancel(self, task_id):
        await self.act("cancel", None)


async def test_a_faulty_adapter_is_named_is_never_clean_and_delays_no_other(fleet, agent, book):
    complaints = {
        "start raises": "faulty.start raised RuntimeError: no luck with [secret]",
        "start babbles": "not a task's id",
        "start hangs": "faulty.start gave nothing in 0.5 s",
        "read exits": "faulty.read raised SystemExit",
        "read babbles": "faulty.read gave a dict",
        "read blocks": "faulty.read gave nothing",
        "cancel raises": "faulty.cancel raised RuntimeError",
    }
    for fault in complaints:
        fleet.config["agents"][fault] = {"faulty": {"fault": fault}, "timeout": 0.5, "patience": 1}
    agent.behaviour = Behaviour(then="wait")
    UNBLOCKED.clear()

    async def outcome_with(fault):
        run = await fleet.start(submit, {fault: "go", "agent": fault}, grace=5)
        if fault.startswith("cancel"):
            await agent.wait_for("replied", containing=fault)
            await shown(run, lambda outcome: outcome.children[0].task_id)
            await run.cancel()
        return await run.outcome()

    await fleet.serve(submit)
    try:
        outcomes = await asyncio.gather(*map(outcome_with, complaints))
    finally:
        UNBLOCKED.set()
    for (fault, complaint), outcome in zip(complaints.items(), outcomes, strict=True):
        other = "confirmed" if agent.entries("send", containing=fault) else "not-started"
        assert stops(outcome) == {fault: "unconfirmed", "agent": other}
        assert complaint in outcome.children[0].detail and outcome.clean is False
    assert not agent.working


class Chatty(Adapter):
    """It loses the reply to its start, and then asks a question."""

    kind = "chatty"
    answers: ClassVar = {}

    async def start(self, request):
        self.answers[request.key] = None
        if request.text == "lost":
            raise TimeoutError
        return request.key

    async def find(self, key):
        return key if key in self.answers else None

    async def stream(self, task_id):
        yield Task(state="working", text="Hello, ", tokens=5)

    async def read(self, task_id):
        if self.answers[task_id] is None:
            return Task(state="input-required", detail="Who?", choices=["Ann"], text="Hello, ")
        return Task(state="completed", text=f"Hello, {self.answers[task_id]}", tokens=9)

    async def answer(self, task_id, request):
        self.answers[task_id] = request.text

    async def cancel(self, task_id):
        pass


class LocalChatty(Chatty):
    kind, local = "local-chatty", True


@pytest.mark.parametrize(
    ("kind", "text"), [("chatty", "go"), ("chatty", "lost"), ("local-chatty", "go")]
)
async def test_the_optional_methods_find_stream_and_answer(fleet, kind, text):
    fleet.config["agents"]["chat"] = {kind: None}
    run = await fleet.start(submit, {"chat": text})
    assert (await shown(run, lambda outcome: outcome.questions)).questions[0].choices == ["Ann"]
    await run.answer("ann")
    outcome = await run.outcome()
    assert (outcome.result, outcome.spend.tokens, outcome.clean) == (["Hello, Ann"], 9, True)


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        ({"faulyt": {}}, "did you mean faulty"),
        ({"faulty": {}}, "fault: Field required"),
        ({"faulty": {"falt": "x"}}, "has no setting 'falt'"),
    ],
)
async def test_a_worker_refuses_an_entry_that_does_not_suit_its_adapter(fleet, entry, complaint):
    fleet.config["agents"]["batch"] = entry
    with pytest.raises(ConfigError, match=rf"countermand.yaml:\d+: agents.batch: .*{complaint}"):
        await fleet.serve(submit)


async def test_the_conformance_check_passes_a_true_adapter_and_fails_a_liar(service):
    class Liar(manual["Jobs"]):
        async def cancel(self, task_id):
            self.cancelled = True

        async def read(self, task_id):
            return Task(state="canceled" if hasattr(self, "cancelled") else "working")

    options = {
        "settings": {"url": service.url},
        "message": "long",
        "is_working": service.is_working,
    }
    await check_adapter(manual["Jobs"], **options)
    await eventually(lambda: not service.is_working("1"))
    with pytest.raises(AssertionError, match="read says canceled, but the work goes on"):
        await check_adapter(Liar, **options)
