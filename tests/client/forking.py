"""A prefork server in small: it uses Temporal, forks, and then parent and children all go on."""

import asyncio
import json
import os
import sys
import threading

from temporalio.runtime import Runtime

import countermand

client = countermand.connect_sync()
pinned = countermand.connect_sync(runtime=Runtime.default())


def refusal(action):
    try:
        action()
    except countermand.UsageError as error:
        return str(error)


def report(**fields):
    os.write(1, json.dumps(fields).encode() + b"\n")


asyncio.run(countermand.connect())
waiting = client.start("greet", "parent")
events = waiting.events()
next(events)
watcher = threading.Thread(target=lambda: report(result=waiting.outcome().result), daemon=True)
watcher.start()

children = []
for name in ("first", "second"):
    if pid := os.fork():
        children.append(pid)
        continue
    run = client.start("double", name)
    report(
        result=run.outcome().result,
        large=client.start("double", name * 50_000).outcome().result == name * 100_000,
        inherited=waiting.show().id == waiting.id,
        iterator=refusal(lambda: next(events)),
        runtime=refusal(pinned.runs),
        plain=refusal(lambda: asyncio.run(countermand.connect())),
    )
    sys.exit()

assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0]
next(event for event in events if event.type == "question")
waiting.answer("hello")
watcher.join()
