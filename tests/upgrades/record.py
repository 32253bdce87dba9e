"""`python -m tests.upgrades.record` records runs in every phase, for this version of the package.

It adds the recordings that this version lacks, and never replaces one.
"""

import asyncio
import base64
import hashlib
import json
import socket
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from temporalio.client import Client

import countermand
from countermand.client.history import History
from countermand.client.rpc import until_closed
from countermand.model import names
from countermand.model.outcome import outcome_of
from countermand.testing import Behaviour, SimulatedAgent, local_temporal
from countermand.worker import logs
from countermand.worker.serve import running
from tests.support.fleet import ROOT, effects, eventually, reset, shown
from tests.upgrades import delegations, recordings

WHEN = {
    "waits": Behaviour(then="wait"),
    "defiant": Behaviour(then="wait", on_cancel="unsupported"),
    "asks": Behaviour(then="ask"),
    "large": Behaviour(chunks=2, chunk_size=80_000),
}


class Recorder:
    def __init__(self, client, folder):
        self.client = client
        self.folder = folder

    async def start(self, id, first, message, until, **options):
        run = await self.client.start(delegations.journey, [first, message], id=id, **options)
        await shown(run, until)
        return run

    async def cancel(self, run, name):
        """Record a run as it is, and again once it has been cancelled."""
        await self.save(name, run.id)
        await run.cancel(by="recorder")
        await run.outcome()
        await self.save(f"{name}-canceled", run.id)

    async def save(self, name, id):
        if (path := self.folder / f"{name}.json.gz").exists():
            return
        temporal = self.client.temporal
        handle = temporal.get_workflow_handle(id)
        while True:  # Until the history has stood still for as long as it takes to read it twice.
            history = await handle.fetch_history()
            ledger = (await History(temporal, id).read()).builder.ledger
            if len((await handle.fetch_history()).events) == len(history.events):
                break
        described = await handle.describe()
        memo = await described.memo_value(names.OUTCOME, None)
        is_told = names.JOURNAL in described.raw_info.memo.fields
        found = await self.client.run(id).artifacts() if memo else None
        recording = {
            "id": id,
            "history": scrubbed(json.loads(history.to_json())),
            "told": outcome_of(ledger).model_dump(mode="json") if is_told else None,
            "memo": memo,
            "artifacts": found and [hashlib.sha256(a.text.encode()).hexdigest() for a in found],
        }
        recordings.write(path, recording)

    async def save_tree(self, name, id):
        for depth, level in enumerate(("root", "middle", "leaf")):
            await self.save(f"{name}-{level}", id + "/relay" * depth)

    async def follow_up_of(self, run):
        handle = self.client.temporal.get_workflow_handle(run.id)
        return names.follow_up_id(run.id, (await handle.describe()).run_id)

    async def find(self, workflow_type):
        async def listed():
            query = f"WorkflowType = '{workflow_type}'"
            return [run.id async for run in self.client.temporal.list_workflows(query)]

        return (await eventually(listed))[0]


def is_guided(outcome):
    return any(artifact.source == "guide" for artifact in outcome.artifacts)


def is_asking(outcome):
    return bool(outcome.questions)


async def record_phases(recorder):
    start, save = recorder.start, recorder.save

    run = await start("working", "card", "waits", is_guided, supersede="key")
    await save("working", run.id)
    await save("child-completed", f"{run.id}/leg")
    newer = await start("newer", "card", "asks", is_asking, supersede="key")
    await save("superseded", run.id)
    await save("supersede", await recorder.find(names.SUPERSEDE))
    await save("agent-asks", newer.id)

    run = await start("approval", "card", "large", is_asking)
    await save("waiting-for-approval", run.id)
    await run.answer("yes")
    await run.outcome()
    await save("completed", run.id)

    run = await start("stopping", "card", "defiant", is_guided, grace="1h")
    await run.cancel(by="recorder")
    await shown(run, lambda outcome: outcome.children[-1].state == "canceling")
    await save("stopping", run.id)

    run = await start("undoing", "slow", "waits", is_guided)
    await run.cancel(by="recorder")
    await shown(run, lambda outcome: effects(outcome)["card"] == "undoing")
    await save("undoing", run.id)
    delegations.undos_may_end.set()
    await run.outcome()
    await save("canceled", run.id)

    run = await start("unclean", "stuck", "defiant", is_guided, grace=1)
    await run.cancel(by="recorder")
    await run.outcome()
    await run.retry("card")
    await save("unclean", run.id)
    await save("follow-up", await recorder.follow_up_of(run))

    run = await recorder.client.start(delegations.relay, 2, id="tree")
    await shown(run, lambda outcome: outcome.artifacts)
    await recorder.client.temporal.get_workflow_handle(run.id).signal(names.CANCEL)
    await run.outcome()
    await recorder.save_tree("canceled", run.id)

    run = await start("terminated", "card", "waits", is_guided)
    await recorder.client.temporal.get_workflow_handle(run.id).terminate()
    await eventually(recorder.client.sweep)
    await recorder.client.temporal.get_workflow_handle(await recorder.follow_up_of(run)).result()
    await save("terminated", run.id)
    await save("follow-up-of-terminated", await recorder.follow_up_of(run))
    await save("sweep", await recorder.find(names.SWEEP))


async def record_features(recorder):
    client = recorder.client
    guided = {
        "find-host": delegations.pinned,
        "withdrawn-question": delegations.impatient,
        "raw-calls": delegations.native,
    }
    for name, delegation in guided.items():
        run = await client.start(delegation, id=name, grace=1)
        await shown(run, is_guided)
        await recorder.cancel(run, name)

    run = await client.start(delegations.rounds, 2, id="continued", principal="ann")
    await shown(run, is_guided)
    await recorder.cancel(run, "continued")

    await client.check("journey")
    await recorder.save("catalog", names.catalog_id(client.task_queue))

    await client.run("withdrawn").cancel(by="recorder", before_start=True)
    await until_closed(client.temporal.get_workflow_handle("withdrawn"))
    await recorder.save("withdrawn", "withdrawn")

    run = await client.start(delegations.pinned, id="reset")
    first = (await shown(run, is_guided)).children[0].task_id
    await reset(client.temporal, run.id)
    await shown(run, lambda outcome: {c.task_id for c in outcome.children} - {None, first})
    await recorder.cancel(run, "reset")

    # Its id is such that those built on it are longer than 255 bytes.
    run = await recorder.start("long-" + "x" * 248, "stuck", "waits", is_guided)
    await recorder.cancel(run, "long-id")
    await run.retry("card")
    await recorder.save("long-id-follow-up", await recorder.follow_up_of(run))

    delegations.undos_may_end.clear()
    run = await client.start(delegations.stubborn_relay, 2, id="short-cut")
    await shown(run, lambda outcome: outcome.artifacts)
    await recorder.save_tree("short-cut-working", run.id)
    await run.cancel(by="recorder")
    await shown(client.run(f"{run.id}/relay/relay"), lambda o: effects(o)["card"] == "undoing")
    await recorder.save_tree("short-cut-undoing", run.id)
    delegations.undos_may_end.set()
    await run.outcome()
    await recorder.save_tree("short-cut-canceled", run.id)


async def record_mistakes(recorder):
    """What 0.1.0 let pass, and later versions do not."""
    run = await recorder.client.start(delegations.careless, id="careless")
    await shown(run, is_guided)
    await recorder.cancel(run, "careless")


def scrubbed(value):
    """With no stack trace. Anything else that names this machine is an error."""
    if isinstance(value, list):
        return [scrubbed(each) for each in value]
    if not isinstance(value, dict):
        return value
    texts = [text for text in value.values() if isinstance(text, str) and "stackTrace" not in value]
    if isinstance(value.get("data"), str):
        texts.append(base64.b64decode(value["data"]).decode(errors="replace"))
    for text in texts:
        own = (f"@{socket.gethostname()}", str(ROOT), sys.prefix, f"{tempfile.gettempdir()}/")
        assert not any(mark in text for mark in own), f"this names the machine: {text}"
    return {key: scrubbed(each) for key, each in value.items() if key != "stackTrace"}


async def main():
    logs.configure(level="error")
    folder = recordings.RECORDED / version("countermand")
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        store = Path(scratch, "store")
        async with local_temporal(ui_port=None) as server, SimulatedAgent(when=WHEN) as agent:
            config = {
                "agents": {"agent": {"a2a": agent.url}},
                "store": {"folder": store},
                "sweep_every": 0,
                "host": "recorder",
            }
            temporal = await Client.connect(server.address, identity="recorder")
            client = await countermand.connect(temporal, task_queue="recorded", config=config)
            recorder = Recorder(client, folder)
            worker = running(client, [delegations], workflows=[delegations.Plain])
            async with worker, asyncio.timeout(300):
                await record_phases(recorder)
                await record_features(recorder)
                if folder.name == "0.1.0":
                    await record_mistakes(recorder)
        files = {
            path.name: base64.b64encode(path.read_bytes()).decode() for path in store.glob("*/*")
        }
        if not (folder / recordings.STORE).exists():
            recordings.write(folder / recordings.STORE, files)
    print(f"there are {len(list(folder.iterdir())) - 1} histories in {folder.relative_to(ROOT)}")


if __name__ == "__main__":
    asyncio.run(main())
