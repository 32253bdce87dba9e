"""The adapter against real servers, judged by the work that they counted."""

from decimal import Decimal

from countermand.model.values import Spend, as_parts
from dev.interop.a2a.agents import AGENTS, KEY_VARIABLE, LISTING, SDKS, job, on, written


@on(*AGENTS)
async def test_a_task_completes_in_the_dialect_of_its_card(real):
    async with real.worker() as worker:
        heard = await worker.start(message := job(3))
        assert (await worker.adapter.client.dialect()).name == real.dialect
    closing = "done\n" if real.name == "agno-team" else ""
    assert (heard.last.state, heard.text) == ("completed", written(3) + closing)
    assert real.units(message) == 3


@on(*SDKS, "fasta2a")
async def test_another_worker_takes_over_a_watch(real):
    async with real.worker() as first:
        begun = await first.begin(message := job(12))
    async with real.worker() as second:
        heard = await second.watch(begun.next_call())
    heard.reports[:0] = begun.reports
    assert (heard.last.state, heard.text) == ("completed", written(12))
    assert real.units(message) == 12


@on(*SDKS)
async def test_a_stop_needs_nothing_from_a_watcher_that_died(real):
    async with real.worker() as first:
        begun = await first.begin(message := job(2000))
    async with real.worker() as second:
        stopped = await second.stop(begun.next_call())
    assert stopped.last.state == "canceled"
    assert stopped.text == written(await real.final_units(message))


@on("sdk-0_3", "js")
async def test_chunks_that_a_slow_stop_stores_twice_are_kept_once(real):
    async with real.worker() as worker:
        watcher = await worker.begin(message := job(2000, "slow"))
        stopped = await worker.stop(watcher.next_call())
        await watcher
    assert (watcher.last.state, watcher.text) == ("canceled", written(real.units(message)))
    assert watcher.text != stopped.text, "this server no longer stores chunks twice"


@on(*SDKS, "fasta2a")
async def test_a_question_is_answered(real):
    async with real.worker() as worker:
        asked = await worker.start(job(1, "ask"))
        assert asked.last.state == "input-required"
        call = asked.next_call(parts=as_parts(job(2)), turn=1, question=asked.last.question)
        heard = await worker.answer(call)
    heard.reports[:0] = asked.reports
    assert (heard.last.state, heard.text) == ("completed", written(1) + written(2))
    assert (heard.last.task_id == asked.last.task_id) == (real.name != "fasta2a")


@on(*AGENTS)
async def test_a_lost_send_is_found_where_tasks_can_be_listed(real):
    async with real.worker() as first, real.worker() as second:
        begun = await first.begin(message := job(2000 if real.name in LISTING else 4))
        stopped = await second.stop(begun.call)
        await begun
    if real.name in LISTING:
        assert (stopped.last.state, stopped.last.task_id) == ("canceled", begun.last.task_id)
        assert await real.final_units(message) < 2000
    else:
        assert stopped.last.obstacle.startswith("send lost")
        assert real.units(message) == 4


@on("agno", "agno-no-db")
async def test_an_agno_crash_is_a_failure(real):
    async with real.worker() as worker:
        heard = await worker.start(job(2, "crash"))
    assert (heard.last.state, heard.text) == ("failed", written(2))


@on("agno", "agno-no-db")
async def test_agno_reports_its_usage(real):
    async with real.worker() as worker:
        heard = await worker.start(job(2))
    assert heard.last.usage == Spend(usd=Decimal("0.25"), tokens=2)


@on("agno", "agno-no-db", "agno-team")
async def test_agno_is_not_stopped_until_its_tool_call_has_ended(real):
    async with real.worker() as worker:
        watcher = worker.start(message := job(30, "tool"))
        await real.reaches(message, 1)
        await watcher.until(lambda heard: heard.latest("task_id"))
        worker.stop(watcher.next_call())
        await watcher
        assert real.units(message) == 30
    assert (watcher.last.state, watcher.text, watcher.last.unclean) == ("canceled", "", None)


@on("agno", "agno-no-db", "agno-team")
async def test_an_agno_run_is_lost_with_its_holder(real):
    async with real.worker() as holder:
        begun = await holder.begin(message := job(2000))
    async with real.worker() as other:
        assert (await other.watch(begun.next_call())).last.fault.startswith("run lost")
        stopping = other.stop(begun.next_call())
        if real.name == "agno-no-db":
            await stopping.until(lambda h: (h.latest("obstacle") or "").startswith("not found"))
        else:
            assert (await stopping).last.state == "canceled"
            assert (stopping.last.unclean is not None) == (real.name == "agno-team")
        assert (await other.start(job(3))).last.state == "completed"
    assert await real.final_units(message) < 2000


@on("agno")
async def test_agno_refuses_a_wrong_key(real, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "not-the-key")
    async with real.worker() as worker:
        heard = await worker.start(message := job(1))
    assert (heard.last.state, heard.last.retry_in) == ("unsent", None)
    assert heard.last.detail.startswith("not authorized")
    assert real.units(message) == 0
