"""Tool calls in whole runs, on both transports and in both eras, judged by the server's log."""

import asyncio
import json
import uuid
from contextlib import suppress

import pytest
from temporalio import activity

from countermand import ConfigError, TooLate
from countermand.model import names
from countermand.settings.config import load
from countermand.worker.attend import AgentBatch
from countermand.worker.tasks.batch import OpenBatch
from tests.agents.mcp.servers import (
    COMMAND,
    NEW,
    OLD,
    Served,
    call,
    is_alive,
    over_http,
    stay,
    tool,
)
from tests.support.fleet import eventually, shown, stops

pytestmark = pytest.mark.heavy

EVERY_WAY = [(transport, era) for transport in ("stdio", "http") for era in (OLD, NEW)]


@pytest.fixture(scope="module")
async def shared(tmp_path_factory):
    async with over_http(COMMAND, tmp_path_factory.mktemp("mcp") / "log") as served:
        yield served


@pytest.fixture
def use(fleet, shared, tmp_path):
    def use(transport, era=None, **settings):
        log = tmp_path / "log"
        served = shared if transport == "http" else Served(log, {"mcp": [*COMMAND, str(log)]})
        fleet.config["agents"]["server"] = {**served.settings, "version": era, **settings}
        fleet.config["agents"]["server"]["spares"] = 0  # The SDK takes a second to import.
        return served

    return use


@pytest.fixture
def name():
    return uuid.uuid4().hex


async def outcome_of(fleet, message):
    return await (await fleet.start(call, message)).outcome()


async def cancelled(fleet, served, message, **options):
    run = await fleet.start(call, message, **options)
    await served.reached("start", message["arguments"]["name"])
    await run.cancel()
    return run, await run.outcome()


@pytest.mark.parametrize(("transport", "era"), EVERY_WAY)
async def test_results_and_errors(fleet, use, name, transport, era):
    served = use(transport, era, stateless=True)
    outcome = await outcome_of(fleet, tool("reserve", name=name))
    assert (outcome.result["data"], outcome.children[0].kind) == ({"id": f"id-{name}"}, "mcp")
    reply = (await outcome_of(fleet, tool("media"))).result
    parts = reply["artifacts"][0]["parts"]
    assert [part.get("text") or part.get("raw") or part["url"] for part in parts] == [
        *("two things", "aGk=", "page", "file:///b.txt")
    ]

    for message, cause in [
        (tool("refuse"), "no rooms"),
        (tool("reserve", nmae=name), "name"),
        (tool("reserv", name=name), "no tool 'reserv'; did you mean reserve?"),
        ({"name": "book"}, 'is {"tool": NAME'),
    ]:
        outcome = await outcome_of(fleet, message)
        assert (outcome.state, outcome.clean) == ("failed", True) and cause in outcome.error
    assert served.names("book").count(name) == 1


@pytest.mark.parametrize(("transport", "era"), EVERY_WAY)
async def test_questions(fleet, use, transport, era):
    served = use(transport, era)
    run = await fleet.start(call, tool("confirm"))
    [question] = (await shown(run, lambda outcome: outcome.questions)).questions
    assert (
        question.text == "How many?\nThe MCP server 'server' asks this. To refuse, answer decline."
    )
    await run.answer("some")
    await shown(run, lambda o: o.questions and "must be a JSON integer" in o.questions[0].text)
    await run.answer("3")
    assert json.loads((await run.outcome()).result["text"]) == {"seats": 3}

    answers = len(served.entries("answered"))
    run = await fleet.start(call, tool("confirm"))
    await shown(run, lambda outcome: outcome.questions)
    await run.cancel()
    assert (await run.outcome()).clean and len(served.entries("answered")) == answers


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_calls_in_one_session_ask_their_questions_side_by_side(fleet, use, transport):
    use(transport, OLD)
    await fleet.serve()
    calls = [{"name": name, "agent": "server", "message": tool("confirm")} for name in "ab"]
    run = await fleet.start("fanout", {"calls": calls})
    await shown(run, lambda outcome: len(outcome.questions) == 2)
    await run.answer("1", to="a")
    await shown(run, lambda o: o.questions and any(c.state == "completed" for c in o.children))

    async def answer_the_other():
        with suppress(TooLate):  # Over stdio a question names no call, and may move to its own.
            return await run.answer("2")

    await eventually(answer_the_other)
    result = (await run.outcome()).result
    seats = [json.loads(result[name]["text"])["seats"] for name in "ab"]
    assert (sorted(seats) if transport == "stdio" else seats) == [1, 2]


@pytest.mark.parametrize(("transport", "era"), EVERY_WAY)
async def test_a_cancel_stops_the_tool_and_is_confirmed_only_with_evidence(
    fleet, use, name, transport, era
):
    served = use(transport, era)
    run = await fleet.start(call, tool("work", name=name), grace=600)
    async for event in run.events():
        if event.type == "progress":
            assert event.text == "half way"
            break
    await run.cancel()
    outcome = await run.outcome()
    if (transport, era) == ("http", NEW):
        assert (outcome.clean, stops(outcome)) == (False, {"server": "unconfirmed"})
        assert outcome.children[0].detail.startswith("no evidence: the call was cancelled")
        await served.reached("stop", name)
    else:
        assert (outcome.clean, stops(outcome)) == (True, {"server": "confirmed"})
        assert name in served.names("stop")


async def test_a_watcher_that_outlasts_a_stop_with_no_evidence_does_not_cost_the_grace(
    fleet, use, name, monkeypatch
):
    served, stop_has_ended = use("http", NEW), asyncio.Event()
    run = await fleet.start(call, tool("work", name=name), grace=600)
    await served.reached("start", name)
    # A watcher calls this just before its last report. So does a send that has to be tried again.
    monkeypatch.setattr(AgentBatch, "_bring_cancel", lambda *_: stop_has_ended.wait())
    await run.cancel()
    async for event in (await fleet.handle(run)).fetch_history_events(wait_new_event=True):
        if event.HasField("activity_task_completed_event_attributes"):
            break
    stop_has_ended.set()
    outcome = await run.outcome()
    assert (outcome.clean, stops(outcome)) == (False, {"server": "unconfirmed"})


async def test_the_end_of_a_task_cannot_overtake_output_that_follows_an_answer(
    fleet, use, monkeypatch
):
    use("stdio", OLD)
    has_output, has_left, has_ended = (asyncio.Event() for _ in range(3))
    final_reports = OpenBatch.last_reports

    async def before_last_report(*_):
        has_output.set()
        await has_left.wait()

    async def answer_is_slow_to_return(batch, read_back):
        if activity.info().task_queue.endswith(names.watch_queue("")):
            reports = await final_reports(batch, read_back)
            has_ended.set()
            return reports
        await has_output.wait()
        reports = await final_reports(batch, read_back)
        has_left.set()
        await has_ended.wait()
        await asyncio.sleep(0.5)
        return reports

    monkeypatch.setattr(AgentBatch, "_bring_cancel", before_last_report)
    monkeypatch.setattr(OpenBatch, "last_reports", answer_is_slow_to_return)
    run = await fleet.start(call, tool("confirm"))
    await shown(run, lambda outcome: outcome.questions)
    await run.answer("3")
    assert (await run.outcome()).result["text"] == '{"seats": 3}'


async def test_a_tool_that_the_config_calls_read_only_needs_no_evidence(fleet, use, name):
    served = use("http", read_only=["work"])
    assert (await cancelled(fleet, served, tool("work", name=name)))[1].clean
    await served.reached("stop", name)


@pytest.mark.parametrize(
    ("era", "settings", "grace"),
    [(OLD, {"cancel_timeout": 0.2}, 600), (NEW, {"cancel_timeout": 600}, 6)],
)
async def test_a_process_that_will_not_stop_is_killed_and_no_other_call_is(
    fleet, use, era, settings, grace
):
    served = use("stdio", era, **settings)
    other = await fleet.start(call, tool("work", name="other"))
    others_process = await served.reached("start", "other")
    _, outcome = await cancelled(fleet, served, tool("stubborn", name="it"), grace=grace)
    assert (outcome.clean, stops(outcome)) == (True, {"server": "killed"})
    assert not any(map(is_alive, served.entries("child")[0]))
    assert is_alive(others_process) and (await other.show()).state == "working"


@pytest.mark.parametrize("era", [OLD, NEW])
async def test_a_thread_that_works_on_over_http_is_not_clean(fleet, tmp_path, era):
    async with over_http(COMMAND, tmp_path / "log") as served:
        settings = {"version": era, "cancel_timeout": 0.3}
        fleet.config["agents"]["server"] = served.settings | settings
        run, outcome = await cancelled(fleet, served, tool("stubborn", name="it"), grace=600)
        assert (outcome.clean, stops(outcome)) == (False, {"server": "unconfirmed"})
        assert not served.entries("stop")
        served.release()
        await served.reached("stop", "it")
        if era == OLD:  # The server answers the call at last, and the follow-up learns of it.
            await shown(run, lambda outcome: outcome.clean)


async def test_a_server_that_dies_fails_the_call_which_is_not_repeated(fleet, use, tmp_path):
    served = use("stdio")
    outcome = await outcome_of(fleet, tool("die"))
    assert "the server exited with 7: out of memory" in outcome.error and outcome.clean
    assert served.names("start") == ["die"]


async def test_a_call_that_is_lost_over_http_is_not_clean(fleet, tmp_path):
    async with over_http(COMMAND, tmp_path / "log") as served:
        fleet.config["agents"]["server"] = served.settings
        outcome = await outcome_of(fleet, tool("die"))
    assert "the tool may be running still" in outcome.error
    assert (outcome.clean, stops(outcome)) == (False, {"server": "unconfirmed"})
    outcome = await outcome_of(fleet, tool("reserve", name="x"))
    assert (outcome.clean, stops(outcome)) == (True, {"server": "not-started"})


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_a_result_past_max_bytes_is_refused_by_name(fleet, use, transport):
    use(transport, max_bytes=100_000)
    outcome = await outcome_of(fleet, tool("big", size=1_000_000))
    assert outcome.state == "failed" and "max_bytes" in outcome.error


@pytest.mark.rare
@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_a_result_of_50_mb_is_whole(fleet, use, transport):
    use(transport)
    run = await fleet.start(call, tool("big", size=50_000_000))
    assert (await run.outcome()).state == "completed"
    assert [len(artifact.text) for artifact in await run.artifacts()] == [50_000_000]


async def test_an_undo_is_another_tool_call_in_python_and_in_a_job(fleet, use, name):
    served = use("http")
    run = await fleet.start(stay, name)
    await shown(run, lambda outcome: outcome.questions)
    await run.cancel()
    outcome = await run.outcome()
    assert outcome.clean and [child.effect for child in outcome.children] == ["undone"] * 2
    assert served.names("release")[-2:] == [f"id-{name}2", name]

    booking = {"message": tool("reserve", name="job"), "undo": tool("release", name="job")}
    calls = [{"name": "a", **booking}, {"name": "b", "message": tool("refuse")}]
    job = {"calls": [{"agent": "server", **each} for each in calls], "limit": 1}
    outcome = await (await (await fleet.client()).start("fanout", job)).outcome()
    assert (outcome.state, outcome.clean, served.names("release")[-1]) == ("failed", True, "job")


async def test_a_secret_reaches_the_server_and_not_history(fleet, use, monkeypatch):
    monkeypatch.setenv("HOTEL_KEY", "a-key-of-some-length")
    use("stdio", pass_env=["HOTEL_KEY"])
    outcome = await outcome_of(fleet, tool("refuse"))
    assert "no rooms for [secret]" in outcome.error


async def test_a_killed_workers_process_is_gone_and_its_call_is_not_repeated(fleet, use):
    served = use("stdio")
    worker = await fleet.spawn("tests.agents.mcp.servers", "tests.support.soon_missed")
    run = await (await fleet.client()).start(call, tool("stubborn", name="it"))
    await served.reached("start", "it")
    await shown(run, lambda outcome: outcome.children and outcome.children[0].task_id)
    worker.kill()
    await fleet.serve(call)
    outcome = await run.outcome()
    assert (outcome.state, outcome.clean) == ("failed", True) and "not repeated" in outcome.error
    assert not any(map(is_alive, served.entries("child")[0])) and served.names("start") == ["it"]


async def test_probe_and_doctor(fleet, use, name):
    served = use("http", read_only=["medai"])
    listed = await fleet.cli("probe", "server", "--json")
    assert (listed.code, listed.json["version"]) == (0, NEW) and name not in served.names("start")
    assert listed.json["tools"][0]["description"] == "Book a room."
    work = json.dumps(tool("work", name=name))
    tried = await fleet.cli("probe", "server", "--message", work)
    assert tried.code == 3 and "unconfirmed" in tried.out
    await served.reached("stop", name)
    assert "read_only names 'medai'" in (await fleet.cli("doctor")).out


@pytest.mark.rare
async def test_probe_and_doctor_start_a_command(fleet, use, name):
    use("stdio")
    tried = await fleet.cli("probe", "server", "--message", json.dumps(tool("work", name=name)))
    assert tried.code == 0 and "confirmed: it read canceled" in tried.out
    assert "it lists 9 tools" in (await fleet.cli("doctor")).out


@pytest.mark.parametrize(
    ("entry", "fault"),
    [
        ({"mcp": "uvx mcp-server-git"}, "a command as a list"),
        ({"mcp": "http://127.0.0.1:1/mcp?api_key=x"}, "give secrets with token_env"),
        ({"mcp": ["git"], "token_env": "KEY"}, "go with a URL"),
        ({"mcp": ["git"], "a2a": "http://127.0.0.1:1"}, "give one of"),
    ],
)
def test_a_wrong_entry_is_refused_with_its_cause(entry, fault):
    with pytest.raises(ConfigError, match=fault):
        load({"agents": {"server": entry}})
