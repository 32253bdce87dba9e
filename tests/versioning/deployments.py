"""Versions of one program, whose steps and undos write down which version ran them."""

import contextlib
import uuid

import pytest
from temporalio import activity
from temporalio.api.workflowservice.v1 import (
    DescribeWorkerDeploymentVersionRequest,
    SetWorkerDeploymentCurrentVersionRequest,
)
from temporalio.common import VersioningBehavior, WorkerDeploymentVersion
from temporalio.service import RPCError
from temporalio.worker import WorkerDeploymentConfig

from countermand import Saga, Undo, delegation
from countermand.client import versions
from countermand.model import names
from countermand.testing import Behaviour
from tests.support import steps
from tests.support.fleet import eventually


def program(build):
    """By name. From v2 on `trip` has a new first step, so no older run of it would replay."""

    @activity.defn
    async def reserve(what: str) -> None:
        await steps.current.write(f"+{what} {build}")

    @activity.defn
    async def release_in_build(undo: Undo[str, None]) -> None:
        await steps.current.write(f"-{undo.input} {build}")

    def do(saga, what, **options):
        return saga.step(
            reserve, what, name=what, undo=release_in_build, undo_attempts=1, **options
        )

    @delegation
    async def leg(saga: Saga, name: str) -> None:
        await do(saga, f"{name}.seat")
        await do(saga, f"{name}.file", host=await saga.host())
        await saga.delegate("agent", name)

    @delegation
    async def trip(saga: Saga, name: str) -> None:
        if build != "v1":
            await do(saga, f"{name}.check")
        await do(saga, name)
        await saga.ask("Go?")
        await saga.delegate(leg, name)

    @delegation(versioning_behavior="auto-upgrade")
    async def errand(saga: Saga, name: str) -> None:
        await do(saga, name)
        await saga.ask("Go?")
        await do(saga, f"{name}.more")

    @delegation(versioning_behavior=VersioningBehavior.PINNED)
    async def rounds(saga: Saga, number: int) -> None:
        await do(saga, f"round{number}")
        await saga.continue_as_new(number + 1, upgrade=await saga.ask("Upgrade?") == "yes")

    @delegation
    async def files(saga: Saga, count: int) -> None:
        await saga.ask("Go?")
        host = await saga.host()
        await saga.gather(*(do(saga, f"file{n}", host=host) for n in range(count)))

    @delegation
    async def tour(saga: Saga) -> str:
        return build

    found = [reserve, release_in_build, leg, trip, errand, rounds, files, *[tour] * (build != "v1")]
    return {getattr(each, "name", None) or each.__name__: each for each in found}


class Deployment:
    def __init__(self, fleet, stack):
        self.name = f"app-{uuid.uuid4().hex[:8]}"
        self._fleet, self._stack, self._workers = fleet, stack, {}

    def version(self, build):
        return WorkerDeploymentVersion(self.name, build)

    def config(self, build, default=VersioningBehavior.PINNED):
        return WorkerDeploymentConfig(self.version(build), True, default)

    async def start(self, build, without=(), versioned=True):
        sources = [each for name, each in program(build).items() if name not in without]
        config = self.config(build) if versioned else None
        stack = await self._stack.enter_async_context(contextlib.AsyncExitStack())
        await stack.enter_async_context(self._fleet.serving(*sources, deployment_config=config))
        self._workers[build if versioned else None] = stack

    async def stop(self, build):
        await self._workers.pop(build).aclose()

    async def task_queues(self, build):
        """Those that Temporal has in the version: a name for each kind of task."""
        temporal = (await self._fleet.client()).temporal
        request = DescribeWorkerDeploymentVersionRequest(namespace=temporal.namespace)
        request.deployment_version.deployment_name = self.name
        request.deployment_version.build_id = build
        try:
            found = await temporal.workflow_service.describe_worker_deployment_version(request)
        except RPCError:
            return []
        return [each.name for each in found.version_task_queues]

    async def make_current(self, build):
        temporal, queue = (await self._fleet.client()).temporal, self._fleet.queue
        request = SetWorkerDeploymentCurrentVersionRequest(
            namespace=temporal.namespace, deployment_name=self.name, build_id=build, identity="test"
        )
        shared = [queue, names.control_queue(queue), names.watch_queue(queue)]

        async def routings():
            kinds = [(each, False) for each in shared] + [(each, True) for each in shared[:2]]
            return [await versions.routing(temporal, *each) for each in kinds]

        async def is_registered():
            return len(await self.task_queues(build)) >= len(await routings())

        async def is_current():
            return all(each.current == self.version(build) for each in await routings())

        await eventually(is_registered)
        await temporal.workflow_service.set_worker_deployment_current_version(request, retry=True)
        await eventually(is_current)

    async def deploy(self, build, **options):
        await self.start(build, **options)
        await self.make_current(build)


@pytest.fixture
async def deployment(fleet, agent, book):
    agent.behaviour = Behaviour(then="wait")
    async with contextlib.AsyncExitStack() as stack:
        yield Deployment(fleet, stack)
