"""An agent on fasta2a, with its stock broker and storage.

A cancel cannot stop it, so a job also ends when a file of its name appears.
"""

import os
from contextlib import asynccontextmanager

from common import job, serve, work
from fasta2a import FastA2A, Worker
from fasta2a.broker import InMemoryBroker
from fasta2a.storage import InMemoryStorage


class Counter(Worker):
    async def run_task(self, params):
        id, context = params["id"], params["context_id"]
        name, units, words = job(params["message"]["parts"][0]["text"])
        await self.storage.update_task(id, state="working")
        for unit in range(1, units + 1):
            if os.path.exists(name):
                break
            parts = [{"text": await work(name, unit, context)}]
            chunk = {"artifact_id": name, "name": name, "parts": parts}
            await self.storage.update_task(id, state="working", new_artifacts=[chunk])
            await self.publish_artifact(id, context, chunk, append=unit > 1, last_chunk=False)
        await self.storage.update_task(id, "input-required" if "ask" in words else "completed")

    async def cancel_task(self, params):
        task = await self.storage.load_task(params["id"])
        if task["status"]["state"] != "completed":
            await self.storage.update_task(params["id"], state="canceled")

    def build_message_history(self, history):
        return history

    def build_artifacts(self, result):
        return []


def app(url):
    storage, broker = InMemoryStorage(), InMemoryBroker()

    @asynccontextmanager
    async def lifespan(app):
        async with app.task_manager, Counter(broker=broker, storage=storage).run():
            yield

    return FastA2A(storage=storage, broker=broker, url=url, lifespan=lifespan)


serve(app)
