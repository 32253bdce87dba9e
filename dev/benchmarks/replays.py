"""The CPU that a Replayer takes for a run of many steps, against as many plain activities.

Each replay has a process of its own, because the plugin also shortens the SDK's work for others.
"""

import asyncio
import statistics
import subprocess
import sys
import time
from pathlib import Path

from temporalio.api.history.v1 import History
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from countermand import CountermandPlugin
from dev.benchmarks import calls
from dev.benchmarks.contenders import Arena, Contender, Ours
from dev.benchmarks.rivals import long_run
from dev.benchmarks.trials import Figures

_ROUNDS = 3


async def cpu_of_replay(arena: Arena, count: int) -> Figures:
    plain, ours = Contender("plain", arena), Ours("ours", arena)
    await plain.spawn(long_run.__name__, plain.queue)
    await ours.add_worker(calls.__name__)
    await arena.temporal.start_workflow("Rooms", count, id=plain.name, task_queue=plain.queue)
    await ours.client.start("waiting", count, id=ours.name)
    await asyncio.gather(_record(plain), _record(ours))
    samples: dict[str, list[float]] = {plain.name: [], ours.name: []}
    for _ in range(_ROUNDS):
        for name, seconds in samples.items():
            command = [sys.executable, "-m", __name__, str(arena.folder / name)]
            seconds.append(float(await asyncio.to_thread(subprocess.check_output, command)))
    return {"steps": count} | {name: statistics.median(each) for name, each in samples.items()}


async def _record(contender: Contender) -> None:
    run = contender.arena.temporal.get_workflow_handle(contender.name)
    async for event in run.fetch_history_events(wait_new_event=True):
        if event.HasField("timer_started_event_attributes"):
            break
    await contender.close()
    history = History(events=(await run.fetch_history()).events)
    (contender.arena.folder / contender.name).write_bytes(history.SerializeToString())


async def _replay(file: Path) -> float:
    history = WorkflowHistory(file.name, History.FromString(file.read_bytes()).events)
    # With no build id, the SDK would make one by reading every module that is imported.
    if file.name == "ours":
        replayer = Replayer(workflows=[], plugins=[CountermandPlugin(calls)], build_id="any")
    else:
        replayer = Replayer(workflows=[long_run.Rooms], build_id="any")
    began = time.process_time()
    await replayer.replay_workflow(history)
    return time.process_time() - began


if __name__ == "__main__":
    print(asyncio.run(_replay(Path(sys.argv[1]))))
