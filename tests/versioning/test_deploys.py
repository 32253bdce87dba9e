"""Worker Versioning: which version runs what, as one replaces another."""

import pytest
from temporalio.common import VersioningBehavior
from temporalio.worker import Worker

from countermand import CountermandPlugin, UsageError, delegation
from countermand.client import versions
from countermand.model import names
from countermand.ops import doctor
from countermand.ops.replay import ReplayCheck, histories
from countermand.worker import versioning
from tests.support.fleet import effects, eventually, shown
from tests.versioning.deployments import program


async def asking(client, name, input, **options):
    run = await client.start(name, input, **options)
    await shown(run, lambda outcome: outcome.questions)
    return run


async def checks(client):
    async def connect():
        return client

    return {each.name: each for each in await doctor.run_checks(client.config, connect, [])}


async def until_none_is_pinned(client, version):
    """This is what Temporal counts, to say that a version has drained."""
    query = (
        f"TemporalWorkerDeploymentVersion = '{versions.name_of(version)}' "
        "AND TemporalWorkflowVersioningBehavior = 'Pinned' AND ExecutionStatus = 'Running'"
    )

    async def is_drained():
        return not (await client.temporal.count_workflows(query)).count

    await eventually(is_drained, 20)


def of(book, name):
    return [line for line in book.log if line[1:].startswith(name)]


@pytest.mark.heavy
async def test_a_pinned_run_is_stopped_and_undone_by_its_own_version(
    fleet, deployment, agent, book
):
    client = await fleet.client()
    await deployment.deploy("v1")
    old = await asking(client, "trip", "old", conversation="chat")
    moving = await asking(client, "errand", "moving")
    await client.cancel_all(labels={"team": "none"}, block=True)
    await deployment.start("v2")
    with pytest.raises(UsageError, match="no delegation called 'tour'"):
        await client.start("tour")
    await deployment.make_current("v2")
    assert (await (await client.start("tour")).outcome()).result == "v2"

    await old.answer("yes")
    await moving.answer("yes")
    await eventually(lambda: agent.working)
    await old.cancel()
    assert (await old.outcome()).clean and not agent.working
    done = ["old v1", "old.seat v1", "old.file v1"]
    assert of(book, "old") == [f"+{each}" for each in done] + [f"-{each}" for each in done[::-1]]
    await moving.outcome()
    assert of(book, "moving") == ["+moving v1", "+moving.more v2"]

    # The conversation, the blocks and the catalog all began on v1.
    await until_none_is_pinned(client, deployment.version("v1"))
    await deployment.stop("v1")
    await asking(client, "trip", "new", conversation="chat")
    assert of(book, "new") == ["+new.check v2", "+new v2"]
    assert await client.sweep() == []
    assert [each for each in (await checks(client)).values() if not each.ok] == []
    shared = {fleet.queue, names.control_queue(fleet.queue), names.watch_queue(fleet.queue)}
    assert set(await deployment.task_queues("v2")) == shared


@pytest.mark.heavy
@pytest.mark.rare
async def test_a_follow_up_and_a_later_undo_go_to_the_current_version(fleet, deployment, book):
    client = await fleet.client()
    await deployment.deploy("v1")
    unclean, kept = [await asking(client, "trip", name) for name in ("unclean", "kept")]
    book.failing.add("-unclean v1")
    await unclean.cancel()
    await kept.cancel(keep=True)
    assert [(await run.outcome()).clean for run in (unclean, kept)] == [False, True]
    await until_none_is_pinned(client, deployment.version("v1"))
    await deployment.deploy("v2", without=["release_in_build"])
    await deployment.stop("v1")

    outcome = await unclean.retry()
    assert outcome.clean is False and effects(outcome) == {"unclean": "undo-failed"}
    assert (
        "release_in_build" in outcome.steps[0].detail
        and "not registered" in outcome.steps[0].detail
    )
    await deployment.deploy("v3")
    await shown(unclean, lambda outcome: outcome.clean)
    assert (await kept.undo()).clean
    assert book.log == ["+unclean v1", "+kept v1", "-unclean v3", "-kept v3"]


@pytest.mark.heavy
@pytest.mark.rare
async def test_the_first_deploy_says_what_it_lacks_and_takes_over_open_runs(
    fleet, deployment, book, monkeypatch
):
    client = await fleet.client()
    await deployment.start("v1", versioned=False)
    before = await asking(client, "trip", "before")
    await deployment.stop(None)
    await deployment.start("v1")
    monkeypatch.setattr(versions, "UNTAKEN_SECONDS", 1)
    waiting = await client.start("errand", "waiting")
    command = f"set-current-version --deployment-name {deployment.name} --build-id v1"
    await shown(waiting, lambda outcome: command in str(outcome.warnings))
    check = (await checks(client))[f"workflows on {fleet.queue}"]
    assert not check.ok and check.detail.startswith("no version is current")
    assert check.detail.endswith(command) and of(book, "waiting") == []

    await deployment.make_current("v1")
    await book.reached("+waiting v1")
    await before.answer("yes")
    await book.reached("+before.file v1")
    described = await (await fleet.handle(before)).describe()
    assert versions.pinned_to(described) == deployment.version("v1")


@pytest.mark.heavy
@pytest.mark.rare
async def test_a_pinned_run_moves_on_only_when_it_continues_with_upgrade(fleet, deployment, book):
    await deployment.deploy("v1")
    run = await asking(await fleet.client(), "rounds", 1)
    await deployment.deploy("v2")
    for number, answer in ((2, "no"), (3, "yes")):
        await run.answer(answer)
        await eventually(lambda: len(book.log) == number)  # noqa: B023
        await shown(run, lambda outcome: outcome.questions)
    await run.cancel()
    assert (await run.outcome()).clean
    assert book.log[:3] == ["+round1 v1", "+round2 v1", "+round3 v2"]
    assert book.log[3:] == ["-round3 v2", "-round2 v2", "-round1 v2"]


@pytest.mark.heavy
@pytest.mark.rare
async def test_replay_asks_only_for_the_undos_of_a_pinned_run(fleet, deployment):
    client = await fleet.client()
    await deployment.deploy("v1")
    pinned, moving = await asking(client, "trip", "a"), await asking(client, "errand", "b")
    pinned, moving = [each async for each in histories(client, [pinned.id, moving.id])]
    code = program("v2")
    check = ReplayCheck(list(code.values()), client.config, "default")
    assert (await check.check_if_pinned(client, pinned)).problem is None
    assert "this code starts a.check" in (await check.check(pinned)).problem
    assert await check.check_if_pinned(client, moving) is None
    assert (await check.check(moving)).problem is None
    lacking = ReplayCheck([code["tour"]], client.config, "default")
    assert (
        "need its undo 'release_in_build'"
        in (await lacking.check_if_pinned(client, pinned)).problem
    )


@pytest.mark.heavy
@pytest.mark.rare
async def test_a_pinned_runs_work_on_a_host_goes_to_its_own_version_there(fleet, deployment, book):
    await deployment.deploy("v1")
    run = await asking(await fleet.client(), "files", 20)
    await deployment.deploy("v2")
    await run.answer("yes")
    await run.outcome()
    assert set(book.log) == {f"+file{n} v1" for n in range(20)}


async def test_a_worker_with_no_version_ignores_the_behaviour(fleet, book):
    await fleet.serve(*program("v1").values())
    run = await asking(await fleet.client(), "rounds", 1)
    await run.answer("yes")
    await book.reached("+round2 v1")


async def test_a_worker_of_ones_own_needs_no_default_behaviour(fleet, deployment, book):
    client, code = await fleet.client(), program("v1")
    async with Worker(
        await fleet.temporal.connect(),
        task_queue=fleet.queue,
        plugins=[CountermandPlugin(code["errand"], code["reserve"], config=client.config)],
        deployment_config=deployment.config("v1", VersioningBehavior.UNSPECIFIED),
    ):
        await deployment.make_current("v1")
        await asking(client, "errand", "own")
    assert book.log == ["+own v1"]


@pytest.mark.parametrize(
    ("given", "says"),
    [
        (("app", None, None), "needs both"),
        ((None, None, "pinned"), "needs both"),
        (("my.app", "v1", None), "no '.' or ':'"),
        (("app", "__v1", None), "starts with '__'"),
        (("app", "v1", "sticky"), '"pinned" or "auto-upgrade"'),
    ],
)
def test_a_version_that_temporal_would_refuse_is_refused_at_once(given, says):
    with pytest.raises(UsageError, match=says):
        versioning.deployment(*given)


def test_an_unknown_behaviour_is_refused():
    with pytest.raises(UsageError, match="and not 'latest'"):
        delegation(versioning_behavior="latest")
