"""`clean-store`, judged by the store's files and by whether runs can still be read."""

import asyncio
import contextlib
import os
import time
import uuid
from datetime import timedelta

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import (
    DeleteWorkflowExecutionRequest,
    RegisterNamespaceRequest,
)
from temporalio.client import Client, Schedule, ScheduleActionStartWorkflow, ScheduleSpec

from countermand import Part, Saga, Unavailable, UsageError, connect, delegation
from countermand.cli.store import _LEAST_AGE
from countermand.client.rpc import describe
from countermand.ops.store_cleanup import clean
from countermand.settings.converter import fetch, store_part
from countermand.settings.store import Folder, segments, stores_of
from countermand.testing import Behaviour, local_temporal
from tests.support import talks
from tests.support.fleet import Fleet, eventually
from tests.support.server import QUICK_DELETES, arguments
from tests.support.steps import ask, do

pytestmark = pytest.mark.heavy

BIG = 200_000
CODEC = "tests.support.codecs:Bound"


@delegation
async def write(saga: Saga, letter: str) -> str:
    await do(saga, letter)
    await ask(saga, "task")
    saga.emit("tome", letter.upper() * BIG)
    return letter * BIG


@delegation
async def publish(saga: Saga, letter: str) -> str:
    return await saga.delegate(write, letter, name="writer")


@delegation
async def hold(saga: Saga, given: dict) -> None:
    await saga.ask("Done?")


@pytest.fixture
async def temporal(tmp_path):
    """A server of the test's own, and one that lasts, so that its workers record it."""
    # Each clean-up waits out the listing's lag, and these tests make dozens.
    quick = arguments("history.visibilityProcessorMaxPollRPS=20", *QUICK_DELETES)
    async with local_temporal(
        ui_port=None, database=tmp_path / "temporal.db", arguments=quick
    ) as server:
        yield server


def files(fleet):
    return {path.name: path for path in (fleet.folder / "store").rglob("?" * 64)}


def pass_a_week(fleet):
    for path in files(fleet).values():
        os.utime(path, (time.time() - 7 * 86400,) * 2)


async def serve(fleet, namespaces=1, source=write):
    await fleet.serve(source)
    await eventually(lambda: len([*fleet.folder.glob("store/namespaces/*-*")]) == namespaces)
    return (await fleet.client()).temporal


async def listed(temporal, id, count=1):
    async def check():
        return (await temporal.count_workflows(f"WorkflowId = '{id}'")).count == count

    await eventually(check)


async def expire(temporal, id):
    """What Temporal does at the end of a run's retention."""
    await listed(temporal, id)
    await temporal.workflow_service.delete_workflow_execution(
        DeleteWorkflowExecutionRequest(
            namespace=temporal.namespace, workflow_execution=WorkflowExecution(workflow_id=id)
        )
    )

    async def is_gone():
        return await describe(temporal, id) is None

    await eventually(is_gone)


async def clean_twice(fleet, *arguments, **options):
    for _ in range(2):
        pass_a_week(fleet)
        done = await fleet.cli("clean-store", "--json", *arguments, **options)
        assert done.code == 0, done.err
    return done.json


async def unused(temporal):
    return await store_part(temporal.data_converter, Part(text=uuid.uuid4().hex))


@pytest.mark.parametrize("codec", [pytest.param(None, marks=pytest.mark.rare), CODEC])
async def test_it_removes_what_only_expired_runs_refer_to(fleet, agent, book, codec):
    fleet.config["codec"] = codec
    agent.behaviour = Behaviour(chunks=2, chunk_size=BIG)
    temporal = await serve(fleet)
    kept = await fleet.start(publish, "k")
    before = await kept.outcome(), await kept.artifacts(), [each async for each in kept.events()]
    # Each is held only by a reference: in a small value, a stored one, and a schedule's input.
    parts = [await unused(temporal) for _ in range(3)]
    holders = [
        await fleet.start(hold, {"ref": parts[0].ref}),
        await fleet.start(hold, {"part": parts[1], "padding": "x" * BIG}),
    ]
    given = {"part": parts[2], "padding": "y" * BIG}
    later = ScheduleActionStartWorkflow("hold", given, id="later", task_queue=fleet.queue)
    await temporal.create_schedule("later", Schedule(later, ScheduleSpec()))

    async def all_is_listed():
        asking = [(await each.show()).questions for each in holders]
        return all(asking) and [each async for each in await temporal.list_schedules()]

    await eventually(all_is_listed)
    needed = files(fleet).keys()
    old = await fleet.start(write, "o")
    await old.outcome()
    await expire(temporal, old.id)
    everything = files(fleet)
    assert len(everything) > len(needed)

    assert (await clean(temporal, older_than=3600)).set_aside.values == 0
    pass_a_week(fleet)
    dry = await fleet.cli("clean-store", "--dry-run")
    assert f"set aside  {len(everything) - len(needed)} " in dry.out and files(fleet) == everything
    report = await clean_twice(fleet)
    assert files(fleet).keys() == needed
    assert report["removed"]["values"] == len(everything) - len(needed)
    after = await kept.outcome(), await kept.artifacts(), [each async for each in kept.events()]
    assert after[:2] == before[:2] and len(after[2]) == len(before[2])


async def test_a_value_that_comes_into_use_during_a_clean_up_survives(fleet, monkeypatch):
    temporal, move, runs = await serve(fleet), Folder.move, []
    part = await store_part(temporal.data_converter, Part(text="again"))

    async def move_after_a_new_use(*arguments):
        assert await store_part(temporal.data_converter, Part(text="again")) == part
        runs.append(await fleet.start(hold, {"part": part}))
        await move(*arguments)

    pass_a_week(fleet)
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "move", move_after_a_new_use)
        assert (await clean(temporal, older_than=3600)).set_aside.values == 1
    assert (await clean(temporal, older_than=3600)).removed.values == 0
    await listed(temporal, runs[0].id)
    pass_a_week(fleet)
    assert (await clean(temporal, older_than=3600)).removed.values == 0
    assert (await fetch(temporal.data_converter, part)).text == "again"
    assert [path.parent.name for path in files(fleet).values()] != ["set-aside"]


async def test_a_value_of_a_run_that_is_listed_late_is_kept(fleet, late_listing):
    temporal = (await fleet.client()).temporal
    part = await unused(temporal)
    late_listing.seconds = 1.5
    await (await fleet.client()).start(hold, {"part": part})
    report = await clean(temporal, older_than=0)
    assert (report.kept.values, report.set_aside.values) == (1, 0)


async def test_runs_go_on_while_all_is_set_aside_again_and_again(fleet, book):
    temporal, store = await serve(fleet), Folder(fleet.folder / "store")

    async def set_aside_and_put_back():
        while True:
            for each in await store.contents(""):
                await store.move(each.name, "", "set-aside")
            await asyncio.sleep(0.2)
            await clean(temporal, older_than=timedelta(hours=1).total_seconds())

    cleaning = asyncio.create_task(set_aside_and_put_back())
    for _ in range(3):
        run = await fleet.start(publish, "s")
        assert (await run.outcome()).result == "s" * BIG
        assert (await run.artifacts())[-1].parts[0].text in (
            "S" * BIG,
            "chunk 1\nchunk 2\nchunk 3\n",
        )
    assert cleaning.cancel()


async def test_it_changes_nothing_until_it_can_read_all_who_use_the_store(fleet, book, tmp_path):
    stranger = await fleet.cli("clean-store")
    assert stranger.code == 2 and "no worker of the namespace 'default'" in stranger.err
    assert (await fleet.cli("clean-store", "--older-than", "5s")).code == 2
    await unused(await serve(fleet))
    garbage = files(fleet).keys()
    (folder := tmp_path / "other").mkdir()
    async with (
        local_temporal(ui_port=None, database=folder / "temporal.db") as server,
        Fleet(server, folder, fleet.config["agents"]) as other,
    ):
        other.config |= {"store": {"folder": "../store"}, "codec": CODEC}
        await other.serve(write)
        await eventually(lambda: len([*tmp_path.glob("store/namespaces/*-*")]) == 2)
        await (run := await other.start(write, "t")).outcome()
        await listed(await server.connect(), run.id)
        pass_a_week(fleet)
        everything = files(fleet)
        (profiles := tmp_path / "temporal.toml").write_text(
            f'[profile.other]\naddress = "{server.address}"'
        )
        env = {"TEMPORAL_CONFIG_FILE": str(profiles)}
        unreached = await fleet.cli("clean-store")
        assert unreached.code == 1 and f"default at {server.address}" in unreached.err
        unread = await fleet.cli("clean-store", "--profile", "other", env=env)
        assert unread.code == 1 and "--codec" in unread.err and files(fleet) == everything
        await clean_twice(fleet, "--profile", "other", "--codec", CODEC, env=env)
        assert files(fleet).keys() == everything.keys() - garbage
        assert (await run.artifacts()) and (await run.outcome()).result == "t" * BIG
    id = unreached.err.partition("(id ")[2].partition(",")[0]
    await clean_twice(fleet, "--forget", id)
    assert not files(fleet) and (await fleet.cli("clean-store")).code == 0


async def test_without_the_config_that_names_the_folder_it_changes_nothing(fleet):
    client = await fleet.client()
    await listed(client.temporal, (await client.start(hold, {"padding": "x" * BIG})).id)
    with pytest.raises(Unavailable, match=r"`store.folder`.*nothing was changed"):
        await clean(
            (await connect(await fleet.temporal.connect(), config={})).temporal, older_than=0
        )


async def test_it_keeps_the_input_of_an_activity_that_is_in_no_workflow(fleet):
    temporal, minute = (await fleet.client()).temporal, timedelta(minutes=1)
    await temporal.start_activity(
        "theirs", "x" * BIG, id="alone", task_queue="theirs", start_to_close_timeout=minute
    )

    async def is_listed():
        return (await temporal.count_activities("")).count

    await eventually(is_listed)
    assert (await clean(temporal, older_than=0)).kept.values == 1


async def test_a_damaged_value_stops_it(fleet):
    temporal = await serve(fleet)
    await listed(temporal, (await fleet.start(hold, {"part": await unused(temporal)})).id)
    [path] = files(fleet).values()
    path.write_bytes(b"")
    with pytest.raises(Unavailable, match=r"is damaged.*nothing was changed"):
        await clean(temporal, older_than=0)


@pytest.mark.rare
async def test_a_namespace_that_has_never_had_a_worker_keeps_its_input(fleet, tmp_path):
    temporal = await serve(fleet)
    request = RegisterNamespaceRequest(namespace="other")
    request.workflow_execution_retention_period.FromTimedelta(timedelta(days=1))
    await temporal.workflow_service.register_namespace(request)
    other = await Client.connect(fleet.temporal.address, namespace="other")

    async def start():
        with contextlib.suppress(UsageError, Unavailable):  # A new namespace takes a moment.
            client = await connect(other, config=fleet.config_file)
            return await client.start(hold, {"padding": "x" * BIG})

    await listed(other, (await eventually(start)).id)
    needed = files(fleet).keys()
    await clean_twice(fleet)
    assert needed and files(fleet).keys() == needed


async def test_a_local_temporal_keeps_its_values_for_as_long_as_it_runs(fleet):
    temporal = await serve(fleet)
    async with local_temporal(ui_port=None) as server:
        await unused((await connect(await server.connect(), config=fleet.config_file)).temporal)
        [record] = [
            p for p in fleet.folder.glob("store/namespaces/*") if server.address in p.read_text()
        ]
        os.utime(record, (time.time() + 3600,) * 2)
        assert (await clean(temporal, older_than=0)).kept.values == 1
    os.utime(record)
    assert (await clean(temporal, older_than=0)).set_aside.values == 1 and not record.exists()


@pytest.mark.rare
async def test_values_that_are_older_than_the_record_of_writers_are_left_to_a_person(fleet):
    (fleet.folder / "store/aa").mkdir(parents=True)
    (fleet.folder / "store/aa" / ("a" * 64)).write_text("from a client of 0.2.0")
    await serve(fleet)
    assert (await clean_twice(fleet))["unattributed"]["values"] == len(files(fleet)) == 1
    await clean_twice(fleet, "--unattributed")
    assert not files(fleet)


async def test_in_temporal_it_removes_what_is_unused_and_renews_what_was_terminated(
    fleet, monkeypatch
):
    del fleet.config["store"]
    monkeypatch.setenv("XDG_DATA_HOME", str(fleet.folder))
    (old := fleet.folder / "countermand/store/aa" / ("a" * 64)).parent.mkdir(parents=True)
    old.write_text("from a client of 0.2.0")
    temporal = (await fleet.client()).temporal
    store, parts = stores_of(temporal.data_converter)[-1], [Part(text=c * 600_000) for c in "abc"]
    held, late, _ = [await store_part(temporal.data_converter, part) for part in parts]

    async def has(values, aside):
        async def check():
            return [len(await store.contents(a)) for a in ("", "set-aside")] == [values, aside]

        await eventually(check)

    async def read(part):
        anew = await connect(await fleet.temporal.connect(), config={})
        return await fetch(anew.temporal.data_converter, part)

    async def start(part):
        await listed(temporal, (await (await fleet.client()).start(hold, {"part": part})).id)

    await start(held)
    await has(6, 0)
    assert (await fleet.cli("clean-store", "--json")).json["kept"]["values"] == 3
    assert (await clean(temporal, older_than=0)).set_aside.values == 2
    await has(2, 4)
    assert await read(late) == parts[1]
    await start(late)
    report = await clean(temporal, older_than=0)
    assert (report.put_back.values, report.removed.values) == (1, 1)
    await has(4, 0)
    for piece in await store.contents(""):
        await temporal.get_workflow_handle(f"countermand.value/{piece.name}").terminate()
    await has(0, 0)
    await clean(temporal, older_than=0)
    await has(4, 0)
    assert [await read(each) for each in (held, late)] == parts[:2]
    assert old.exists()


async def test_it_keeps_the_segments_of_a_conversation_and_what_they_refer_to(fleet):
    temporal = await serve(fleet, source=talks.refer)
    part = await unused(temporal)
    run = await fleet.start(talks.refer, part.ref[::-1])
    await run.outcome()
    await listed(temporal, run.id)
    needed = files(fleet).keys()
    await unused(temporal)
    await clean_twice(fleet)
    assert files(fleet).keys() == needed and len(needed) > 3
    await expire(temporal, run.id)
    await clean_twice(fleet)
    assert not files(fleet)


async def test_a_segment_that_a_new_run_reuses_outlives_the_clean_up_of_the_old(fleet, monkeypatch):
    del fleet.config["store"]
    temporal, given = (await fleet.client()).temporal, {"turns": 5, "size": 10_000}
    store = stores_of(temporal.data_converter)[-1]

    async def forgotten_run():
        await (run := await fleet.start(talks.talk, given)).outcome()
        await expire(temporal, run.id)

    async def is_empty(area):
        return not await store.contents(area)

    await forgotten_run()
    await eventually(lambda: store.contents(""))
    assert (await clean(temporal, older_than=0)).set_aside.values
    await eventually(lambda: is_empty(""))
    # The worker remembers these segments, and the command allows no second clean-up this soon.
    assert 2 * segments.TRUSTED_SECONDS < _LEAST_AGE
    monkeypatch.setattr(segments, "TRUSTED_SECONDS", 0)
    assert (await clean(temporal, older_than=0)).removed.values
    await eventually(lambda: is_empty("set-aside"))
    await (new := await fleet.start(talks.talk, given)).outcome()
    await listed(temporal, new.id)
    for _ in range(2):
        assert (await clean(temporal, older_than=0)).set_aside.values == 0
    anew = (await connect(await fleet.temporal.connect(), config={})).temporal.data_converter
    sent = await anew.decode(await talks.references(fleet, new))
    assert [*map(talks.digest, sent)] == talks.expected(**given)
