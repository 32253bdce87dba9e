"""A worker process: it serves until it is told to stop, then drains."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

from temporalio import client as temporal
from temporalio.worker import Worker, WorkerDeploymentConfig

from countermand.adapters import Adapter
from countermand.client.client import Client, connect_temporal
from countermand.model.errors import CountermandError, UsageError
from countermand.saga.definition import catch_all
from countermand.settings.config import ConfigSource, load
from countermand.worker import logs, versioning
from countermand.worker.discovery import Plugin, Source, discover
from countermand.worker.plugin import CountermandPlugin, state_of

DRAIN = 30.0

logger = logging.getLogger(__name__)


def serve(
    *sources: Source,
    task_queue: str | None = None,
    config: ConfigSource = None,
    adapters: Sequence[type[Adapter]] = (),
    plugins: Sequence[Plugin] = (),
    deployment_config: WorkerDeploymentConfig | None = None,
) -> None:
    """Be a worker for these modules, packages or delegations, until SIGTERM or Ctrl-C.

    It uses the Temporal plugins that those modules hold, as well as `plugins`. With no
    `deployment_config`, it has a version if TEMPORAL_DEPLOYMENT_NAME and TEMPORAL_WORKER_BUILD_ID
    are set, and its runs are then pinned by default.
    """
    served = [*plugins, *sources, *adapters]

    async def main() -> None:
        logs.configure(metrics=os.environ.get(logs.METRICS_VARIABLE))
        deployment = deployment_config or versioning.deployment()
        client = await connect_for(served, task_queue, config)
        await serve_until_stopped(client, served, deployment_config=deployment)

    gc.set_threshold(50_000)
    try:
        asyncio.run(main())
    except CountermandError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)


async def connect_for(
    sources: Sequence[Source],
    task_queue: str | None,
    config: ConfigSource,
    connect: Callable[..., Awaitable[temporal.Client]] = connect_temporal,
) -> Client:
    """The client for a worker of these sources, whose plugins may set the data converter."""
    settings, plugins = load(config), discover(sources).client_plugins
    return Client(await connect(plugins=plugins), task_queue=task_queue, config=settings)


async def serve_until_stopped(
    client: Client,
    sources: Sequence[Source],
    drain: float = DRAIN,
    ready: Callable[[list[str]], object] = lambda delegations: None,
    **options: Any,
) -> None:
    stop = asyncio.Event()
    with on_signals(stop.set):
        async with running(client, sources, drain, workflows=[catch_all()], **options) as worker:
            # It sets its namespace up first. If that fails, it runs for a moment only to stop.
            while not (worker.is_running and state_of(worker).is_set_up):
                await asyncio.sleep(0.01)
            served = sorted(discover(sources).delegations)
            fields = {"task_queue": client.task_queue, "delegations": served}
            logger.info("worker is up", extra={"fields": fields})
            # A full collection walks all that was imported, and would stall a cancel for that long.
            gc.freeze()
            ready(served)
            await stop.wait()
            logger.info("worker is draining")
    logger.info("worker has stopped")


@contextlib.asynccontextmanager
async def running(
    client: Client, sources: Sequence[Source], drain: float = 0, **options: Any
) -> AsyncIterator[Worker]:
    """A worker for the length of the block. Then steps in flight get `drain` seconds to end."""
    found = discover(sources)
    plain = [each for name, each in found.workflows.items() if name not in found.delegations]
    options["workflows"] = list(dict.fromkeys([*options.get("workflows", ()), *plain]))
    worker = Worker(
        client.temporal,
        task_queue=client.task_queue,
        plugins=[*found.worker_plugins, CountermandPlugin(*sources, config=client.config)],
        graceful_shutdown_timeout=timedelta(seconds=drain),
        plugin_shutdown_timeout=None,
        **options,
    )
    async with worker:
        yield worker


@contextlib.contextmanager
def on_signals(action: Callable[[], object]) -> Iterator[None]:
    """Do `action` on the first SIGINT or SIGTERM. A second one ends the process at once."""
    loop, kinds = asyncio.get_running_loop(), (signal.SIGINT, signal.SIGTERM)

    def first() -> None:
        for kind in kinds:
            loop.remove_signal_handler(kind)
            signal.signal(kind, signal.SIG_DFL)
        action()

    for kind in kinds:
        loop.add_signal_handler(kind, first)
    try:
        yield
    finally:
        for kind in kinds:
            loop.remove_signal_handler(kind)
