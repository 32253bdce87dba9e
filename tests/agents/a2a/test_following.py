"""Sending a message and following its task."""

from decimal import Decimal

import pytest

from countermand.model.values import Part, Spend, as_parts
from countermand.testing.a2a import Behaviour
from tests.agents.a2a.driver import DIALECTS, Worker, pair

every_dialect = pytest.mark.parametrize("dialect", DIALECTS)
streamed_or_polled = pytest.mark.parametrize("streaming", [True, False])


@every_dialect
@streamed_or_polled
async def test_a_task_is_followed_to_an_end_that_was_read_back(dialect, streaming):
    plan = Behaviour(pace=0.01, usd="0.25", tokens=10)
    async with pair(plan, dialect=dialect, streaming=streaming) as (agent, worker):
        heard = await worker.start(deadline=1_800_000_000)
    assert (heard.last.state, heard.text) == ("completed", "chunk 1\nchunk 2\nchunk 3\n")
    assert heard.reports[0].task_id == agent.task().id
    assert heard.last.usage == Spend(usd=Decimal("0.75"), tokens=30)
    assert agent.entries("get")[-1].time >= agent.entries("completed")[0].time
    [send] = agent.entries("send")
    assert send.detail == {"countermand": {"run": "run-1", "deadline": "2027-01-15T08:00:00.000Z"}}


@every_dialect
@streamed_or_polled
async def test_a_direct_message_completes_with_no_task(dialect, streaming):
    plan = Behaviour(chunks=["hello"], then="message")
    async with pair(plan, dialect=dialect, streaming=streaming) as (_, worker):
        heard = await worker.start()
    assert (heard.last.state, heard.text, heard.latest("task_id")) == ("completed", "hello", None)


@every_dialect
async def test_text_data_and_files_travel_both_ways(dialect):
    parts = [
        Part(text="naïve ☃"),
        Part(data={"n": 42, "tags": ["a", None]}),
        Part.file(b"\x00\xff", "a.bin", "application/octet-stream"),
        Part(url="https://files.example/b.pdf", filename="b.pdf", media_type="application/pdf"),
    ]
    async with pair(Behaviour(chunks=parts), dialect=dialect) as (agent, worker):
        heard = await worker.start(parts)
    assert agent.task().messages[0].parts == parts
    assert heard.parts == parts


@pytest.mark.parametrize(("then", "detail"), [("fail", "the sim"), ("reject", "rejected: the sim")])
async def test_a_failure_keeps_its_output_and_says_why(then, detail):
    async with pair(Behaviour(then=then)) as (agent, worker):
        heard = await worker.start()
    assert heard.last.state == "failed"
    assert heard.last.detail.startswith(detail)
    assert heard.text == agent.task().output


@every_dialect
@streamed_or_polled
async def test_another_worker_answers_a_question_and_the_output_continues(dialect, streaming):
    plan = Behaviour(chunks=["Paris or Rome? "], then="ask", question="Which city?")
    async with pair(plan, dialect=dialect, streaming=streaming) as (agent, worker):
        asked = await worker.start()
        assert (asked.last.state, asked.last.detail) == ("input-required", "Which city?")
        async with Worker(agent.url) as other:
            rest = await other.answer(asked.next_call(parts=as_parts("Rome"), turn=1))
    assert rest.last.state == "completed"
    rest.reports[:0] = asked.reports
    assert rest.text == "Paris or Rome? Rome"
    assert len({message.id for message in agent.task().messages}) == 2


async def test_a_demand_for_authorization_is_a_question():
    async with pair(Behaviour(then="ask-auth", question="Sign in")) as (_, worker):
        heard = await worker.start().until(lambda heard: heard.latest("question"))
    assert heard.last.state == "input-required"
    assert heard.last.detail == "authorization required: Sign in"


async def test_an_answer_to_a_task_that_has_ended_is_not_sent():
    async with pair(Behaviour(then="ask")) as (agent, worker):
        asked = await worker.start()
        agent.task().stop()
        heard = await worker.answer(asked.next_call(parts=as_parts("yes")))
    assert heard.last.state == "canceled"
    assert len(agent.entries("send")) == 1


async def test_a_second_task_continues_the_context_of_the_first():
    async with pair() as (agent, worker):
        first = await worker.start("one")
        await worker.start("two", context_id=first.latest("context_id"))
    assert agent.task("one").context_id == agent.task("two").context_id


async def test_closing_a_watch_leaves_the_task_for_another_worker():
    async with pair(Behaviour(then="run", pace=0.01, progress="reading")) as (agent, worker):
        first = await worker.begin()
        await first.close()
        await agent.wait_for("disconnected")
        assert agent.working
        async with Worker(agent.url) as other:
            second = await other.watch(first.next_call()).until(lambda heard: heard.chunks)
            agent.release()
            await second
    second.reports[:0] = first.reports
    assert (second.last.state, second.text) == ("completed", agent.task().output)
    assert first.latest("progress") == "reading"
    assert len(agent.entries("send")) == 1
    assert not agent.entries("cancel")


async def test_a_watch_outlasts_an_outage():
    async with pair(Behaviour(then="wait")) as (agent, worker):
        heard = await worker.begin()
        await agent.go_offline()
        agent.release()
        await agent.wait_for("completed")
        await agent.go_online()
        await heard
    assert (heard.last.state, heard.text) == ("completed", agent.task().output)


async def test_an_agent_that_stays_away_is_a_fault_and_not_an_end():
    async with pair(Behaviour(then="wait"), {"patience": 0.2}) as (agent, worker):
        heard = await worker.begin()
        await agent.go_offline()
        await heard
    assert heard.last.state is None
    assert heard.last.fault.startswith("the task cannot be read back: no connection")


@pytest.mark.parametrize(
    "quirk",
    [{"stream": way} for way in ("hangs", "ends-early", "breaks", "no-end", "repeats", "lies")]
    + [{"read": "doubled"}, {"read": "dropped"}],
    ids=str,
)
async def test_each_chunk_is_kept_once_whatever_the_stream_and_the_store_do(quirk):
    async with pair(Behaviour(chunks=5, pace=0.02, **quirk)) as (agent, worker):
        heard = await worker.start()
        assert agent.task().state == "completed"
    assert (heard.last.state, heard.text) == ("completed", agent.task().output)


async def test_output_comes_by_polling_once_a_stream_has_hung():
    async with pair(Behaviour(then="wait", stream="hangs")) as (agent, worker):
        heard = await worker.start().until(lambda heard: "chunk 3" in heard.text)
        assert heard.text == agent.task().output


@pytest.mark.parametrize("shape", [{"chunks": 3_000}, {"chunks": 1, "chunk_size": 5_000_000}])
async def test_a_large_output_comes_whole_and_once(shape):
    async with pair(Behaviour(**shape)) as (agent, worker):
        heard = await worker.start()
    assert heard.text == agent.task().output
    assert sum(len(part.text) for chunk in heard.chunks for part in chunk.parts) == len(heard.text)


async def test_text_that_json_allows_but_utf8_does_not_is_made_safe():
    odd = Part.model_construct(data={"\ud800": [float("nan"), float("inf"), 1.5]})
    async with pair(Behaviour(chunks=["a\ud83db", odd], progress="\udc00")) as (_, worker):
        heard = await worker.start()
    assert heard.parts == [Part(text="a\ufffdb"), Part(data={"\ufffd": [None, None, 1.5]})]


@streamed_or_polled
@pytest.mark.parametrize(
    ("broken", "words"),
    [
        ("html", "HTML, not JSON"),
        ("truncated", "truncated"),
        ("unknown-state", "unknown task state 'TASK_STATE_PONDERING'"),
        ("endless", "longer than 500,000 bytes"),
    ],
)
async def test_a_broken_agent_is_a_fault_that_names_the_cause(broken, words, streaming):
    plan = Behaviour(then="wait", broken=broken)
    async with pair(plan, {"max_bytes": 500_000}, streaming=streaming) as (agent, worker):
        heard = await worker.start()
        assert words in heard.last.fault
        stopped = await worker.stop(heard.next_call())
        assert stopped.last.state == "canceled"
        assert not agent.working


async def test_endless_output_is_cut_off():
    plan = Behaviour(then="run", chunk_size=50_000, pace=0.001)
    async with pair(plan, {"max_bytes": 500_000}) as (_, worker):
        heard = await worker.start()
    assert "500,000 bytes" in heard.last.fault
    assert len(heard.text) <= 500_000
