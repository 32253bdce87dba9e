"""With no `store` in the config, no value depends on one machine's disk."""

import asyncio
import hashlib
import json
import random
import uuid
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
from temporalio import activity, workflow
from temporalio.worker import Replayer, Worker

import countermand
from countermand import CountermandPlugin, Part, Saga, Undo, delegation
from countermand.settings.converter import fetch, store_part
from countermand.settings.store import stores_of
from countermand.settings.store.temporal import InTemporal
from countermand.testing import Behaviour, explore, local_temporal
from tests.support.fleet import eventually, shown


def noise(size):
    return random.Random(size).randbytes(size // 2).hex()


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


@activity.defn
async def render(job: dict) -> str:
    return noise(job["size"])


@activity.defn
async def shred(undo: Undo[dict, str]) -> None:
    with open(undo.input["log"], "a") as log:
        log.write(digest(undo.result))


@delegation
async def report(saga: Saga, job: dict) -> str:
    text = await saga.step(render, job, undo=shred)
    await saga.ask("Publish?")
    return text


@pytest.fixture
def fleet(fleet, tmp_path, monkeypatch):
    del fleet.config["store"]
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "disk-0"))
    return fleet


def disk(fleet, number):
    home = fleet.folder / f"disk-{number}"
    return {"HOME": str(home), "XDG_DATA_HOME": str(home)}


@pytest.mark.heavy
@pytest.mark.parametrize("size", [pytest.param(200_000, marks=pytest.mark.rare), 5_000_000])
async def test_workers_and_a_client_with_no_disk_in_common_carry_a_result_and_its_undo(fleet, size):
    log = fleet.folder / "shredded"
    first = await fleet.spawn(__name__, env=disk(fleet, 1))
    kept, undone = [await fleet.start("report", {"size": size, "log": str(log)}) for _ in "ab"]
    for run in (kept, undone):
        await shown(run, lambda outcome: outcome.questions)
    replayed = await fleet.cli("replay", __name__, "--id", kept.id, "--json", env=disk(fleet, 2))
    assert replayed.json == {"checked": 1, "broken": []}
    first.kill()
    await fleet.spawn(__name__, env=disk(fleet, 3))

    await kept.answer("yes")
    await undone.cancel()
    assert digest((await kept.outcome()).result) == digest(noise(size))
    assert (await undone.outcome()).clean and log.read_text() == digest(noise(size))
    assert not list(fleet.folder.glob("disk-*/countermand"))


@delegation
async def tome(saga: Saga, size: int) -> str:
    text = await saga.step(render, {"size": size})
    saga.emit("tome", text)
    return text


@delegation
async def shelf(saga: Saga, size: int) -> str:
    return await saga.delegate(tome, size)


@delegation
async def far(saga: Saga, queue: str) -> int:
    options = {"task_queue": queue, "start_to_close_timeout": timedelta(minutes=1)}
    return len(await workflow.execute_activity(render, {"size": 200_000}, **options))


@delegation
async def listening(saga: Saga) -> None:
    await saga.delegate("agent", "Tell all.")
    await saga.ask("More?")


@workflow.defn(sandboxed=False)
class Theirs:
    @workflow.run
    async def run(self, text: str, depth: int) -> str:
        if depth:
            return await workflow.execute_child_workflow(Theirs.run, args=[text, depth - 1])
        return await workflow.execute_activity(
            render, {"size": len(text)}, start_to_close_timeout=timedelta(minutes=1)
        )


async def size_of_history(temporal, id):
    history = await temporal.get_workflow_handle(id).fetch_history()
    return sum(event.ByteSize() for event in history.events)


@pytest.mark.parametrize("where", ["client", "worker"])
async def test_a_plain_client_reads_whatever_temporal_can_hold(fleet, where):
    plugins = {where: [plugin := CountermandPlugin(shelf, tome, render, config={"sweep_every": 0})]}
    plain, queue = await fleet.temporal.connect(), {"task_queue": fleet.queue}
    temporal = await fleet.temporal.connect(plugins.get("client", []))
    text, ours, theirs = noise(200_000), f"{fleet.queue}-ours", f"{fleet.queue}-theirs"
    async with Worker(temporal, **queue, workflows=[Theirs], plugins=plugins.get("worker", [])):
        await temporal.execute_workflow(Theirs.run, args=[text, 1], id=theirs, **queue)
        assert await plain.execute_workflow("shelf", len(text), id=ours, **queue) == text
    history = await plain.get_workflow_handle(theirs).fetch_history()
    assert "ExternalStorageReference" not in str(history.events)
    assert await plain.get_workflow_handle(theirs).result() == text
    # Only the result is in a run's own history, however often the text has gone through it.
    assert await size_of_history(plain, ours) < 1.2 * len(text)
    history = await plain.get_workflow_handle(ours).fetch_history()
    await Replayer(workflows=[], plugins=[plugin]).replay_workflow(history)


@pytest.mark.heavy
async def test_another_workflow_has_more_than_temporal_holds_on_any_worker(fleet, monkeypatch):
    text = noise(3_000_000)
    temporal = await fleet.temporal.connect([CountermandPlugin(render, config={"sweep_every": 0})])
    async with Worker(temporal, task_queue=fleet.queue, workflows=[Theirs]):
        await temporal.execute_workflow(
            Theirs.run, args=[text, 0], id=fleet.queue, task_queue=fleet.queue
        )
    monkeypatch.setenv("XDG_DATA_HOME", str(fleet.folder / "disk-1"))
    elsewhere = await fleet.temporal.connect([CountermandPlugin(config={})])
    assert digest(await elsewhere.get_workflow_handle(fleet.queue).result()) == digest(text)


async def test_a_worker_that_has_only_the_steps_keeps_their_results_out_of_history(fleet):
    await fleet.serve(far)
    client = await fleet.client()
    only_steps = Worker(
        await fleet.temporal.connect(),
        task_queue=(queue := f"{fleet.queue}-steps"),
        plugins=[CountermandPlugin(render, config=client.config)],
    )
    async with only_steps:
        run = await fleet.start(far, queue)
        assert (await run.outcome()).result == 200_000
    assert await size_of_history(client.temporal, run.id) < 100_000


async def test_with_a_codec_the_stored_bytes_stay_encoded(fleet, monkeypatch):
    fleet.config["codec"], put, written = "tests.support.codecs:Bound", InTemporal.put, []

    async def spy(store, name, content):
        written.append(content)
        await put(store, name, content)

    monkeypatch.setattr(InTemporal, "put", spy)
    run, text = await fleet.start(tome, 150_000), noise(150_000)
    assert (await run.outcome()).result == (await run.artifacts())[0].text == text
    assert written and not any(text[:32].encode() in content for content in written)


async def test_a_write_may_be_cut_short_raced_and_repeated(fleet, monkeypatch):
    converter, put = (await fleet.client()).temporal.data_converter, InTemporal.put
    part = Part(text=str(uuid.uuid4()) * 40_000)

    async def cut(store, name, content):
        await put(store, name, content)
        raise ConnectionError

    with monkeypatch.context() as patch, pytest.raises(Exception, match="store failed"):
        patch.setattr(InTemporal, "put", cut)
        await store_part(converter, part)
    references = await asyncio.gather(*(store_part(converter, part) for _ in range(3)))
    assert references == [await store_part(converter, part)] * 3
    assert await fetch(await new_converter(fleet), references[0]) == part


async def new_converter(fleet):
    """One that has nothing in memory."""
    client = await countermand.connect(await fleet.temporal.connect(), config=fleet.config_file)
    return client.temporal.data_converter


async def test_a_read_that_is_cut_short_goes_on_from_where_it_was(fleet, monkeypatch):
    part, get, read = Part(text=str(uuid.uuid4()) * 20_000), InTemporal.get, []
    reference = await store_part(await new_converter(fleet), part)
    converter = await new_converter(fleet)

    async def only_one(store, name, area=""):
        if read:
            raise TimeoutError
        read.append(name)
        return await get(store, name, area)

    monkeypatch.setattr(InTemporal, "get", only_one)
    with pytest.raises(Exception, match=r"TimeoutError|retrieve failed"):
        await fetch(converter, reference)
    read.clear()
    assert await fetch(converter, reference) == part


async def test_values_are_in_no_list_and_stay_readable_whatever_store_is_set_later(fleet):
    folders = [{"folder": fleet.folder / path} for path in ("disk-0/countermand/store", "new")]
    temporal, part = await fleet.temporal.connect(), Part(text=str(uuid.uuid4()))
    former, default, later = [
        (await countermand.connect(temporal, config={"store": store})).temporal.data_converter
        for store in (folders[0], {}, folders[1])
    ]
    in_folder, in_temporal = await store_part(former, part), await store_part(default, part)
    assert in_folder != in_temporal
    for converter in (default, later):
        assert await fetch(converter, in_folder) == await fetch(converter, in_temporal) == part
    await eventually(partial(stores_of(default)[-1].contents, ""))
    assert not (await temporal.count_workflows("WorkflowType = 'countermand.value'")).count


@pytest.mark.heavy
async def test_values_are_kept_by_a_server_that_refuses_to_hide_them():
    arguments = ["--dynamic-config-value", "frontend.searchAttributesNumberOfKeysLimit=0"]
    async with local_temporal(ui_port=None, arguments=arguments) as server:
        temporal = (await countermand.connect(await server.connect(), config={})).temporal
        converter, part = temporal.data_converter, Part(text="kept")
        assert await fetch(converter, await store_part(converter, part)) == part
        await eventually(partial(stores_of(converter)[-1].contents, ""))


@pytest.mark.heavy
async def test_doctor_names_the_store(fleet):
    checks = (await fleet.cli("doctor", "--json")).json["checks"]
    detail = "wrote to and read from the store in Temporal"
    assert {"name": "store", "ok": True, "detail": detail} in checks


@pytest.mark.heavy
@pytest.mark.rare
async def test_run_prints_or_writes_all_its_output_before_its_temporal_ends(fleet):
    command, text = ("run", f"{__name__}:tome", "--input", 200_000), noise(200_000)
    env = disk(fleet, 1) | {"TEMPORAL_ADDRESS": ""}
    printed = (await fleet.cli(*command, "--json", env=env)).json
    assert printed["result"] == text and printed["artifacts"][0]["parts"] == [{"text": text}]
    done = await fleet.cli(*command, env=env)
    folder = Path(done.err.partition("The whole output is in ")[2].splitlines()[0])
    assert json.loads((folder / "result.json").read_text()) == text
    assert (folder / "tome.txt").read_text() == text and not folder.stat().st_mode & 0o077


@pytest.mark.heavy
@pytest.mark.rare
@pytest.mark.timeout(900)
async def test_the_most_output_that_an_agent_may_give_outlives_its_worker(fleet, agent):
    agent.behaviour = Behaviour(chunks=99, chunk_size=2**20)
    first = await fleet.spawn(__name__, env=disk(fleet, 1))
    run = await fleet.start("listening")
    async for event in run.events():
        if event.type == "question":
            break
    first.kill()
    await fleet.spawn(__name__, env=disk(fleet, 2))
    await run.cancel()
    assert (await run.outcome()).clean
    said = "".join(entry.detail for entry in agent.entries("chunk"))
    assert digest((await run.artifacts())[0].text) == digest(said)


@pytest.mark.heavy
async def test_the_explorer_needs_no_store(fleet):
    def check(outcome):
        return outcome.state != "completed" or outcome.result == noise(200_000)

    await explore(tome, 200_000, check=check, config={}, temporal=fleet.temporal)
    assert not list(fleet.folder.glob("disk-*/countermand"))
