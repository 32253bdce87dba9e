"""A task queue with its config, and workers and commands on it: in this process or in others."""

import asyncio
import contextlib
import json
import os
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest

import countermand
from countermand.model import names
from countermand.worker.serve import connect_for, running
from tests.support import commands

ROOT = Path(__file__).parents[2]


async def eventually(check, timeout=60):
    """Wait until `check()`, which may be async, gives something true, and return that."""
    async with asyncio.timeout(timeout):
        while True:
            value = check()
            if value := await value if asyncio.iscoroutine(value) else value:
                return value
            await asyncio.sleep(0.03)


async def shown(run, condition):
    """The first Outcome so far of which `condition` holds."""
    seen = []

    async def check():
        seen[:] = [await run.show()]
        return condition(seen[0]) and seen[0]

    try:
        return await eventually(check)
    except TimeoutError:
        raise AssertionError(f"the last Outcome was {seen}") from None


async def swept(client):
    """Sweep until an orphan has its follow-up, which a late report from its worker may start."""
    query = f"WorkflowType = '{names.FOLLOW_UP}' AND TaskQueue = '{client.task_queue}'"

    async def is_swept():
        return await client.sweep() or (await client.temporal.count_workflows(query)).count

    await eventually(is_swept)


async def reset(temporal, id, after=None, execution=None):
    """Reset a run to its first workflow task, or the first after an event that `after` picks."""
    history = await temporal.get_workflow_handle(id, run_id=execution).fetch_history()
    start = next(event.event_id for event in history.events if after is None or after(event))
    task = next(
        event
        for event in history.events[start:]
        if event.HasField("workflow_task_completed_event_attributes")
    )
    await temporal.workflow_service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(
            namespace=temporal.namespace,
            workflow_execution=WorkflowExecution(workflow_id=id, run_id=execution or ""),
            workflow_task_finish_event_id=task.event_id,
            reason="a test",
            request_id=str(uuid.uuid4()),
        )
    )


def effects(scope):
    return {step.name: step.effect for step in scope.steps}


def stops(scope):
    return {child.name: child.stop for child in scope.children}


@dataclass
class Finished:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Fleet:
    """Change `config` before first using `client()`, `serve()`, `spawn()` or `cli()`."""

    def __init__(self, temporal, folder, agents):
        self.temporal = temporal
        self.folder = folder
        self.queue = f"test-{uuid.uuid4().hex[:8]}"
        self.config = {"agents": agents, "store": {"folder": "store"}, "sweep_every": 0}
        self._client = None
        self._serving = False
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    @property
    def config_file(self):
        path = self.folder / "countermand.yaml"
        if not path.exists():
            path.write_text(json.dumps(self.config, indent=1, default=str))
        return path

    @property
    def environment(self):
        return os.environ | {
            "TEMPORAL_ADDRESS": self.temporal.address,
            "COUNTERMAND_CONFIG": str(self.config_file),
            "COUNTERMAND_TASK_QUEUE": self.queue,
            "PYTHONPATH": str(ROOT),
        }

    async def client(self):
        self._client = self._client or await self._connect()
        return self._client

    async def _connect(self):
        return await countermand.connect(
            await self.temporal.connect(), task_queue=self.queue, config=self.config_file
        )

    async def serve(self, *sources, **options):
        """Run a worker in this process until the test ends."""
        return await self._stack.enter_async_context(self.serving(*sources, **options))

    @contextlib.asynccontextmanager
    async def serving(self, *sources, **options):
        self._serving = True
        client = await connect_for(sources, self.queue, self.config_file, self.temporal.connect)
        async with running(client, sources, **options) as worker:
            yield worker

    async def start(self, delegation, input=None, **options):
        """Start a run. For a delegation itself, rather than a name, a worker is started first."""
        if not isinstance(delegation, str) and not self._serving:
            await self.serve(delegation)
        return await (await self.client()).start(delegation, input, **options)

    async def handle(self, run):
        return (await self.client()).temporal.get_workflow_handle(run.id)

    async def process(self, *arguments, cwd=ROOT, env=None, **options):
        """`countermand ARGUMENTS`, killed when the test ends."""
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "countermand", *map(str, arguments)),
            cwd=cwd,
            env=self.environment | (env or {}),
            **{"stdin": asyncio.subprocess.DEVNULL, "stdout": asyncio.subprocess.PIPE, **options},
        )

        async def end():
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()

        self._stack.push_async_callback(end)
        return process

    async def spawn(self, *arguments, **options):
        """A worker in a process of its own, once it is up."""
        process = await self.process("worker", "--json", *arguments, **options)
        assert await process.stdout.readline(), "the worker did not start"
        return process

    async def cli(self, *arguments, cwd=ROOT, env=None):
        """`countermand ARGUMENTS`, once it has ended."""
        if commands.can_fork(env := env or {}):
            code, out, err = await commands.run([*map(str, arguments)], cwd, self.environment | env)
        else:
            pipe = asyncio.subprocess.PIPE
            process = await self.process(*arguments, cwd=cwd, env=env, stderr=pipe)
            out, err = await process.communicate()
            code = process.returncode
        return Finished(code, out.decode(), err.decode())
