"""CountermandPlugin: adds Countermand to a Temporal client and its workers."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from typing import Any

from temporalio.client import Client, ClientConfig, WorkflowHistory
from temporalio.converter import DataConverter
from temporalio.plugin import SimplePlugin
from temporalio.worker import (
    Plugin,
    PollerBehaviorSimpleMaximum,
    Replayer,
    ReplayerConfig,
    Worker,
    WorkerConfig,
)

from countermand.adapters import Adapter
from countermand.addons.bulk.worker import BulkCancels
from countermand.addons.conversations.worker import ConversationKeeper
from countermand.addons.feed.worker import FeedFollower
from countermand.addons.resets.worker import CutOffReader
from countermand.addons.resume.worker import Resuming
from countermand.addons.stranded.worker import StrandedRuns
from countermand.addons.viewers.worker import UnviewedRuns
from countermand.addons.webhooks.worker import Webhooks
from countermand.agents.base import Agent
from countermand.builtin import served
from countermand.client.client import connect_temporal
from countermand.model import names
from countermand.model.values import Identity
from countermand.saga import metrics
from countermand.saga._sdk import activity_name
from countermand.saga.delegation import Delegation
from countermand.saga.followup import FollowUp, Sweep
from countermand.saga.interceptor import CallInterceptor
from countermand.saga.legacy import Liveness
from countermand.saga.services import Courier, Supersede, Withdrawn, catalog
from countermand.saga.ui_summary import UiSummary
from countermand.saga.workflow import DelegationWorkflow
from countermand.settings import config as settings
from countermand.settings import store
from countermand.settings.converter import extend, extended, for_our_messages
from countermand.step import effects
from countermand.worker import _sdk, legacy, namespace, queries, replays, versioning
from countermand.worker.attend import AttendActivity
from countermand.worker.control import ControlActivities, collect
from countermand.worker.discovery import Found, Source, discover
from countermand.worker.state import WorkerHooks, WorkerState
from countermand.worker.steps.attempts import AttemptInterceptor
from countermand.worker.stop import StopActivity
from countermand.worker.tasks import send_records
from countermand.worker.tasks.pool import AgentPool
from countermand.worker.witness import process_is_gone

logger = logging.getLogger(__name__)

ADD_ONS: list[type[WorkerHooks]] = [
    CutOffReader,
    FeedFollower,
    BulkCancels,
    StrandedRuns,
    Webhooks,
    UnviewedRuns,
    Resuming,
    ConversationKeeper,
]
_WATCH_HEARTBEAT = 8
"""The longest that the SDK holds back the heartbeat of a watch, in seconds."""
_DEADLOCK_SECONDS = 8
"""The SDK takes 2 s of work for a deadlock, and a gather of thousands can need that long."""
_PASSED_THROUGH = (
    "countermand",
    "pydantic",
    "pydantic_core",
    "annotated_types",
    "typing_inspection",
)
_NO_NAMESPACE = "ReplayNamespace"
_UNLIMITED = 100_000
_WORKFLOW_TASKS = 32
"""At once. They share one core, so with Temporal's 100, a busy worker that has a backlog to replay
can run every one of them past its time-out, again and again, and finish none."""
# Each setting, with Temporal's default, and what replaces that default.
_DEFAULTS = {
    # With fewer, tasks in a burst outwait the time-out below, and each run is replayed.
    "workflow_task_poller_behavior": (None, PollerBehaviorSimpleMaximum(20)),
    # How long a cancel waits for a worker that has died.
    "sticky_queue_schedule_to_start_timeout": (timedelta(seconds=10), timedelta(seconds=1)),
    # How soon a step that heartbeats hears of a cancel.
    "default_heartbeat_throttle_interval": (timedelta(seconds=30), timedelta(seconds=1)),
    "max_heartbeat_throttle_interval": (timedelta(seconds=60), timedelta(seconds=1)),
}


class CountermandPlugin(SimplePlugin):
    """Give it to a Temporal `Client` or `Worker`.

    The worker then serves the delegations, activities and adapters in `sources` (modules, packages,
    their names, or the things themselves) beside its own, and the queues that the stop path needs.

    Other plugins may come before or after it, but it goes last in a `Replayer`. The worker runs 32
    workflow tasks at once, unless you give it a limit or a tuner.
    """

    def __init__(
        self,
        *sources: Source,
        config: settings.ConfigSource = None,
        adapters: Sequence[type[Adapter]] = (),
    ) -> None:
        super().__init__(names.PLUGIN)
        self._sources = (*sources, *adapters)
        self._config = settings.load(config)
        self._namespace: store.Namespace | None = None

    def with_its_plugins(self) -> list[Any]:
        """The plugins that its sources hold or their agents need, and then itself."""
        return [*discover(self._sources).plugins, self]

    def configure_client(self, config: ClientConfig) -> ClientConfig:
        self._namespace = store.Namespace(config["namespace"], config["service_client"])
        config["data_converter"] = self._extend(config)
        return config

    def _extend(self, config: ClientConfig) -> DataConverter:
        """A later plugin that brings a payload converter may refuse to replace ours."""
        converter, plugins = config["data_converter"], config.get("plugins") or ()
        later = list(itertools.dropwhile(lambda each: each is not self, plugins))[1:]
        ours = extend(converter, self._config, self._namespace)
        for plugin in later:
            theirs = getattr(plugin, "data_converter", None)
            theirs = theirs(converter) if callable(theirs) else theirs
            if theirs and theirs.payload_converter_class is not converter.payload_converter_class:
                return replace(ours, payload_converter_class=converter.payload_converter_class)
        return ours

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        self._config.check_agents()
        config["client"] = extended(config["client"], self._config)
        client = for_our_messages(config["client"])
        self._namespace = store.Namespace(client.namespace, client.service_client)
        found = self._add_workflows(config)
        store.note_delegations(client.data_converter, found.delegations)
        agents = AgentPool(self._config, self._make_agent)
        state = WorkerState(client, config["task_queue"], self._config, agents, ADD_ONS)
        config["identity"] = state.name.added_to(config.get("identity") or client.identity)
        config["interceptors"] = [
            *config["interceptors"],
            UiSummary(),
            CallInterceptor(),
            AttemptInterceptor(client, state, config["graceful_shutdown_timeout"]),
        ]
        if (deployment := config.get("deployment_config")) and deployment.use_worker_versioning:
            config["interceptors"] = [*config["interceptors"], versioning.PinnedRuns(deployment)]
            state.is_versioned = True
        metrics.objectives[config["task_queue"]] = self._config.objective
        own: list[Callable[..., Any]] = [*(config.get("activities") or ()), collect]
        own += [*served.activities(self._config), effects.run_as_step]
        for each in (*effects.undos(), *found.activities.values(), *own):
            state.activities[activity_name(each)] = each
        config["activities"] = own + [a for a in state.activities.values() if a not in own]
        if config.get("activity_executor") is None:
            slots = config.get("max_concurrent_activities") or 100
            config["activity_executor"] = ThreadPoolExecutor(slots)
        if config.get("tuner") is None and config.get("max_concurrent_workflow_tasks") is None:
            config["max_concurrent_workflow_tasks"] = _WORKFLOW_TASKS
        options: dict[str, Any] = config  # type: ignore[assignment]
        for name, (theirs, ours) in _DEFAULTS.items():
            if options.get(name) == theirs:
                options[name] = ours
        return config

    def configure_replayer(self, config: ReplayerConfig) -> ReplayerConfig:
        converter = config.get("data_converter") or DataConverter.default
        if (storage := converter.external_storage) is None:
            namespace = _Replayed(config.get("namespace"), self._namespace, self._sources)
            storage = store.used_from(namespace, store.storage(self._config.store))
        converter = replace(converter, external_storage=store.read_only(storage))
        config["data_converter"] = extend(converter, self._config)
        config["interceptors"] = [*(config.get("interceptors") or ()), CallInterceptor()]
        self._add_workflows(config)
        return config

    @contextlib.asynccontextmanager
    async def run_replayer(
        self, replayer: Replayer, histories: AsyncIterator[WorkflowHistory], next: Any
    ) -> AsyncIterator[Any]:
        with contextlib.ExitStack() as stack:
            async with next(replayer, replays.with_journals(replayer, histories, stack)) as results:
                yield results

    def _make_agent(self, name: str, identity: Identity | None) -> Agent:
        """The cancel explorer wraps what this gives."""
        return self._config.make_agent(name, discover(self._sources).adapters.values(), identity)

    def _add_workflows(self, config: WorkerConfig | ReplayerConfig) -> Found:
        DelegationWorkflow.hooks = [hooks for each in ADD_ONS for hooks in each.run_hooks]
        given: Sequence[Any] = config.get("workflows") or ()
        found = discover([*self._sources, *(w for w in given if isinstance(w, Delegation))])
        delegations = list(({d.name: d for d in served.DELEGATIONS} | found.delegations).values())
        config["workflows"] = [
            *(each for each in given if not isinstance(each, Delegation)),
            *(delegation.workflow for delegation in delegations),
            *(catalog(delegations), FollowUp, Sweep, Supersede, Withdrawn),
            *(workflow for each in ADD_ONS for workflow in each.workflows),
        ]
        # To import a delegation's module again for each run would be slow, and httpx would fail.
        modules = found.modules.keys() - {"__main__"}
        runner = config["workflow_runner"]
        config["workflow_runner"] = _sdk.our_runner(runner, [*_PASSED_THROUGH, *modules])
        return found

    def _warn_of_lacking_plugins(self, given: WorkerConfig) -> None:
        needed = {each.name() for each in discover(self._sources).worker_plugins}
        plugins = (*given["client"].config()["plugins"], *given["plugins"])
        had = {each.name() for each in plugins if isinstance(each, Plugin)}
        if lacking := sorted(n for n in needed - had if not n.startswith(names.PREFIX)):
            logger.warning(
                "this worker lacks %s, which its modules need; give its client "
                "plugins=CountermandPlugin(...).with_its_plugins()",
                ", ".join(lacking),
            )

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        """If any worker fails, all stop: to take work and be unable to stop it would be worse."""
        config = worker.config(active_config=True)
        state = state_of(worker)
        self._warn_of_lacking_plugins(worker.config())
        _sdk.set_deadlock_time(worker, _DEADLOCK_SECONDS)
        if not state.is_versioned:
            _sdk.send_no_versioning_behavior(worker)
        stages: list[list[Worker]] = []
        tasks: list[asyncio.Future[None]] = []
        async with contextlib.AsyncExitStack() as stack:
            try:
                stack.enter_context(effects.in_a_worker())
                await stack.enter_async_context(replays.around_replays(worker))
                queries.evict_after_uncommitted_events(worker)
                _sdk.on_failed_task(worker, state.task_failed)
                stack.push_async_callback(state.aclose)
                await stack.enter_async_context(
                    namespace.prepared(config["client"], config["task_queue"], self._config)
                )
                await stack.enter_async_context(state.kept_current())
                await versioning.log_if_not_current(state.client, config)
                stages = _side_workers(config, state)
                for each in () if state.is_versioned else itertools.chain(*stages):
                    _sdk.send_no_versioning_behavior(each)
                tasks = [asyncio.ensure_future(w.run()) for stage in stages for w in stage]
                tasks.append(asyncio.ensure_future(next(worker)))
                state.is_set_up = True
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                # A worker that never ran would leave whoever shuts it down waiting for ever.
                tasks = tasks or [asyncio.ensure_future(next(worker))]
                await worker.shutdown()
                for stage in stages:
                    watches = state.watches.drain(config["graceful_shutdown_timeout"])
                    await asyncio.gather(*(each.shutdown() for each in stage), watches)
            await asyncio.gather(*tasks)


def state_of(worker: Worker) -> WorkerState:
    interceptors = worker.config(active_config=True)["interceptors"]
    return [each.state for each in interceptors if isinstance(each, AttemptInterceptor)][-1]


class _Replayed:
    """A replayer has no client. It reads values through the plugin's, or connects as workers do."""

    def __init__(
        self, name: str | None, known: store.Namespace | None, sources: Sequence[Source]
    ) -> None:
        self._name = None if name == _NO_NAMESPACE else name
        self._known = known
        self._sources = sources

    async def client(self) -> Client:
        if self._known is None:
            client = await connect_temporal(plugins=discover(self._sources).client_plugins)
            self._known = store.Namespace(client.namespace, client.service_client)
        return Client(self._known.service, namespace=self._name or self._known.name)


def _side_workers(main: WorkerConfig, state: WorkerState) -> list[list[Worker]]:
    """In the order of their shutdown: while watchers drain, what they hold can still be stopped."""
    queue, host = main["task_queue"], state.host
    watch, control = names.watch_queue(queue), names.control_queue(queue)
    agents = [AttendActivity(state).attend, StopActivity(state).stop, *legacy.ACTIVITIES]
    watching = agents + [activity for each in state.hooks for activity in each.watch_activities()]
    controls = agents + ControlActivities(state).all()
    controls += [activity for each in state.hooks for activity in each.control_activities()]
    workflows = [workflow for each in state.hooks for workflow in each.control_workflows]
    local: WorkerConfig = {**main, "deployment_config": versioning.outside_the_version(main)}

    def on_host(shared: str) -> list[str]:
        return versioning.host_queues(main, shared, host)

    first = [
        _side_worker(main, watch, watching, polls=4, heartbeat=_WATCH_HEARTBEAT),
        *(_side_worker(local, q, agents, heartbeat=_WATCH_HEARTBEAT) for q in on_host(watch)),
        *(_host_worker(local, q) for q in on_host(queue)),
    ]
    last = [
        _side_worker(
            main,
            control,
            controls,
            polls=10,
            workflows=[Liveness, Courier, *workflows],
        ),
        *(_side_worker(local, q, [*agents, process_is_gone]) for q in on_host(control)),
        _side_worker(local, state.own_queue, [*agents, state.watches.renew, state.witness.ended]),
    ]
    return [first, last]


def _side_worker(
    main: WorkerConfig,
    task_queue: str,
    activities: list[Callable[..., Any]],
    polls: int = 1,
    heartbeat: float = 1,
    workflows: Sequence[type] = (),
) -> Worker:
    return Worker(
        main["client"],
        task_queue=task_queue,
        activities=activities,
        workflows=workflows,
        workflow_runner=main["workflow_runner"],
        max_cached_workflows=0,
        workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
        interceptors=main["interceptors"],
        identity=send_records.identity(main["identity"], main["client"]),
        deployment_config=main["deployment_config"],
        max_concurrent_activities=_UNLIMITED,
        activity_task_poller_behavior=PollerBehaviorSimpleMaximum(polls),
        max_heartbeat_throttle_interval=timedelta(seconds=heartbeat),
        graceful_shutdown_timeout=main["graceful_shutdown_timeout"],
    )


def _host_worker(main: WorkerConfig, task_queue: str) -> Worker:
    """Runs the user's activities for steps that are pinned to this host."""
    return Worker(
        main["client"],
        task_queue=task_queue,
        activities=main["activities"],
        activity_executor=main["activity_executor"],
        shared_state_manager=main["shared_state_manager"],
        interceptors=main["interceptors"],
        identity=main["identity"],
        deployment_config=main["deployment_config"],
        max_concurrent_activities=main["max_concurrent_activities"],
        activity_task_poller_behavior=PollerBehaviorSimpleMaximum(2),
        default_heartbeat_throttle_interval=main["default_heartbeat_throttle_interval"],
        max_heartbeat_throttle_interval=main["max_heartbeat_throttle_interval"],
        graceful_shutdown_timeout=main["graceful_shutdown_timeout"],
    )
