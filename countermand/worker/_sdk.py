"""What a worker needs of Temporal's SDK, and the SDK has no public way to give.

No other file of the worker names anything private to the SDK. `tests/worker/test_sdk.py` has a test
for each piece, which fails if the SDK changes under it. Workflow code has `saga/_sdk.py`.
"""

import asyncio
import ctypes
import hashlib
import logging
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from temporalio import activity
from temporalio.api.enums.v1 import CommandType
from temporalio.bridge import worker as bridge_worker
from temporalio.bridge.proto.workflow_activation import (
    RemoveFromCache,
    WorkflowActivation,
    WorkflowActivationJob,
)
from temporalio.bridge.proto.workflow_completion import WorkflowActivationCompletion
from temporalio.converter import DataConverter, StorageDriverStoreContext, _extstore
from temporalio.worker import (
    UnsandboxedWorkflowRunner,
    Worker,
    WorkflowInstance,
    WorkflowInstanceDetails,
    WorkflowRunner,
)
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, _importer, _restrictions

from countermand.model import limits, names
from countermand.saga.workflow import DelegationWorkflow
from countermand.settings import store

_FAILURES = (RemoveFromCache.NONDETERMINISM, RemoveFromCache.LANG_FAIL, RemoveFromCache.FATAL)
_COMPLETE = CommandType.COMMAND_TYPE_COMPLETE_WORKFLOW_EXECUTION
_SCHEDULE = CommandType.COMMAND_TYPE_SCHEDULE_ACTIVITY_TASK
_EVICTION_CPU_SECONDS = 1.0

logger = logging.getLogger(__name__)


# Definitions and activities.


def workflow_name(value: object) -> str | None:
    """The name that `@workflow.defn` gave a class."""
    own = vars(value) if isinstance(value, type) else {}
    return getattr(own.get("__temporal_workflow_definition"), "name", None)


def _running_activity(inbound: Any) -> Any:
    while hasattr(inbound, "next"):
        inbound = inbound.next
    return inbound._running_activity


def canceller(inbound: Any) -> Callable[[], None]:
    """Cancels the activity behind this interceptor as the SDK would, in a thread too."""
    running, loop = _running_activity(inbound), asyncio.get_running_loop()

    def cancel() -> None:
        holder = running.cancellation_details
        holder.details = holder.details or activity.ActivityCancellationDetails(
            cancel_requested=True
        )
        loop.call_soon(partial(running.cancel, cancelled_by_request=running.cancelled_by_request))

    return cancel


def offer_cancel(
    inbound: Any, takes: Callable[[Callable[[], object]], bool], if_closed: bool = False
) -> None:
    """A workflow's cancel of this activity is first offered to `takes`, to deliver later.

    With `if_closed`, so is the cancel that a heartbeat brings once the workflow has closed.
    """
    running, loop = _running_activity(inbound), asyncio.get_running_loop()
    cancel, holder = running.cancel, running.cancellation_details

    def offered(**options: Any) -> None:
        why = holder.details

        def deliver() -> None:
            holder.details = why
            loop.call_soon(partial(cancel, **options))

        is_asked = options.get("cancelled_by_request") and why and why.cancel_requested
        if (is_asked or (if_closed and why and why.not_found)) and takes(deliver):
            holder.details = None
        else:
            cancel(**options)

    running.cancel = offered


# A worker's workflow tasks.


def set_deadlock_time(worker: Worker, seconds: int) -> None:
    """How long a workflow's code may run without a pause. In debug mode there stays no limit."""
    inner: Any = worker._workflow_worker
    if inner._deadlock_timeout_seconds is not None:
        inner._deadlock_timeout_seconds = seconds


def on_failed_task(worker: Worker, then: Callable[[str, str], object]) -> None:
    """`then` gets the id and the execution. An eviction follows each failed workflow task."""
    inner: Any = worker._workflow_worker
    proceed, ids = inner._handle_activation, dict[str, str]()

    async def handle_activation(act: WorkflowActivation) -> None:
        evicted, reason = None, None
        for job in act.jobs:
            if job.HasField("initialize_workflow"):
                ids[act.run_id] = job.initialize_workflow.workflow_id
            elif job.HasField("remove_from_cache"):
                evicted, reason = ids.pop(act.run_id, None), job.remove_from_cache.reason
        await proceed(act)
        if evicted is not None and reason in _FAILURES:
            then(evicted, act.run_id)

    inner._handle_activation = handle_activation


def send_no_versioning_behavior(worker: Worker) -> None:
    """For a worker with no version. Temporal would refuse each task of a workflow that has one."""
    bridge: Any = worker._bridge_worker
    complete = bridge.complete_workflow_activation

    async def complete_without(completion: WorkflowActivationCompletion) -> None:
        if completion.HasField("successful"):
            completion.successful.ClearField("versioning_behavior")
        await complete(completion)

    bridge.complete_workflow_activation = complete_without


@dataclass(frozen=True)
class Activation:
    """The SDK is about to run a workflow's code, or to evict it from the cache."""

    execution: str
    workflow_type: str
    workflow_id: str
    """It and the type are empty, unless the workflow is entering the cache."""
    is_eviction: bool
    is_replay: bool
    history_length: int
    has_query: bool
    is_only_query: bool
    """Temporal has sent a query with no workflow task, so no command can be given in answer."""
    lacks_history: bool
    """It is an eviction, because the rest of the history could not be fetched."""
    time: float
    """When its workflow task started, by the server's clock."""
    task_timeout: float
    """Zero, unless the workflow is entering the cache."""
    raw: WorkflowActivation = field(repr=False)


def around_activations(
    worker: Worker, handle: Callable[[Activation, Callable[[], Awaitable[None]]], Awaitable[None]]
) -> None:
    """`handle` may wait for something first, and must then call its second argument."""
    inner: Any = worker._workflow_worker
    proceed = inner._handle_activation

    async def handle_activation(act: WorkflowActivation) -> None:
        jobs = {job.WhichOneof("variant"): job for job in act.jobs}
        start = jobs.get("initialize_workflow", WorkflowActivationJob()).initialize_workflow
        eviction = jobs.get("remove_from_cache", WorkflowActivationJob()).remove_from_cache
        query = jobs.get("query_workflow", WorkflowActivationJob()).query_workflow
        activation = Activation(
            act.run_id,
            start.workflow_type,
            start.workflow_id,
            is_eviction="remove_from_cache" in jobs,
            is_replay=act.is_replaying and jobs.keys() != {"query_workflow"},
            history_length=act.history_length,
            has_query="query_workflow" in jobs,
            is_only_query=query.query_id == "legacy_query",
            lacks_history=eviction.reason == RemoveFromCache.PAGINATION_OR_HISTORY_FETCH,
            time=act.timestamp.ToMicroseconds() / 1e6,
            task_timeout=start.workflow_task_timeout.ToMicroseconds() / 1e6,
            raw=act,
        )
        await handle(activation, partial(proceed, act))

    inner._handle_activation = handle_activation


def request_eviction(worker: Worker, execution: str) -> None:
    """It comes after the task in hand, and before any other."""
    worker._bridge_worker.request_workflow_eviction(execution)


class Answers:
    """How a workflow's code has answered each activation of a replay."""

    def __init__(self) -> None:
        self.digests: list[bytes] = []
        self.completions: list[bytes] = []
        self._large: dict[int, int] = {}
        """By an activity's number, the place of the large completion that scheduled it."""

    def __len__(self) -> int:
        return len(self.completions)

    def add(self, digest: bytes, completion: WorkflowActivationCompletion) -> None:
        if len(content := completion.SerializeToString()) >= limits.REPEATING_BYTES:
            commands = completion.successful.commands
            scheduled = (c.schedule_activity for c in commands if c.HasField("schedule_activity"))
            self._large |= {each.seq: len(self) for each in scheduled}
        self.digests.append(digest)
        self.completions.append(content)

    def drop_arguments(self, act: WorkflowActivation) -> None:
        """Of the activities that end here. They are never sent again, and may be conversations."""
        for seq in (j.resolve_activity.seq for j in act.jobs if j.HasField("resolve_activity")):
            if (place := self._large.pop(seq, None)) is not None:
                completion = WorkflowActivationCompletion.FromString(self.completions[place])
                for command in completion.successful.commands:
                    if command.schedule_activity.seq == seq:
                        del command.schedule_activity.arguments[:]
                self.completions[place] = completion.SerializeToString()


class Core:
    """Answers the SDK's core, which checks commands against history, in the place of the code."""

    def __init__(self, worker: Worker) -> None:
        self._inner: Any = worker._workflow_worker
        bridge: Any = worker._bridge_worker
        self._complete = bridge.complete_workflow_activation
        bridge.complete_workflow_activation = self._note_and_complete
        self._awaited: dict[str, Callable[[WorkflowActivationCompletion], None]] = {}

    async def _note_and_complete(self, completion: WorkflowActivationCompletion) -> None:
        if note := self._awaited.pop(completion.run_id, None):
            note(completion)
        await self._complete(completion)

    def note_answer(
        self, act: Activation, answers: Answers, on_failure: Callable[[], object]
    ) -> None:
        """The code is about to get this activation. Its answer is noted before the core has it."""
        digest = _digest(act.raw)
        answers.drop_arguments(act.raw)

        def note(completion: WorkflowActivationCompletion) -> None:
            on_failure() if completion.HasField("failed") else answers.add(digest, completion)

        self._awaited[act.execution] = note

    @staticmethod
    def is_answered(act: Activation, answers: Answers, place: int) -> bool:
        return _digest(act.raw) == answers.digests[place]

    async def repeat(self, answers: Answers, place: int) -> None:
        await self._complete(WorkflowActivationCompletion.FromString(answers.completions[place]))

    async def fail(self, act: Activation, why: str) -> None:
        """An eviction follows."""
        completion = WorkflowActivationCompletion(run_id=act.execution)
        completion.failed.failure.message = why
        await self._complete(completion)

    async def feign_eviction(self, act: Activation) -> None:
        """The core forgets the workflow, and its code stays as it is."""
        completion = WorkflowActivationCompletion(run_id=act.execution)
        completion.successful.SetInParent()
        await self._complete(completion)

    def evict(self, execution: str) -> asyncio.Future[None]:
        """End the code of a workflow that the core has forgotten."""
        act = WorkflowActivation(run_id=execution)
        act.jobs.add().remove_from_cache.reason = RemoveFromCache.LANG_REQUESTED
        running = self._inner._running_workflows.pop(execution)
        return asyncio.get_running_loop().run_in_executor(None, running.activate, act)


def _digest(act: WorkflowActivation) -> bytes:
    act.available_internal_flags.sort()  # The core has them in a set.
    return hashlib.sha256(act.SerializeToString(deterministic=True)).digest()


# The runner, which makes each workflow's instance.


def our_runner(runner: WorkflowRunner, passed_through: Iterable[str]) -> WorkflowRunner:
    """A runner of the user's own class is left to make its instances as it likes."""
    _skip_needless_passes()
    _shorten_type_checks()
    if type(runner) is UnsandboxedWorkflowRunner:
        return _Unsandboxed()
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    restrictions = runner.restrictions.with_passthrough_modules(*passed_through)
    if type(runner) is SandboxedWorkflowRunner:
        return _Sandboxed(restrictions=restrictions, runner_class=runner.runner_class)
    return replace(runner, restrictions=restrictions)


class _Sandboxed(SandboxedWorkflowRunner):
    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        instance: Any = super().create_instance(det)
        inside = instance.globals_and_locals["__temporal_in_sandbox"]
        # With a store, the SDK enters the sandbox several times for each payload, to get its
        # context. That runs none of the user's code, so it can be done from outside.
        instance.get_serialization_context = inside.get_serialization_context
        instance.get_external_store_context = inside.get_external_store_context
        return _evictable(_marking_payloads(instance, inside.instance, det), inside.instance)


class _Unsandboxed(UnsandboxedWorkflowRunner):
    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        instance = super().create_instance(det)
        return _evictable(_marking_payloads(instance, instance, det), instance)


def _marking_payloads(
    instance: WorkflowInstance, inner: Any, details: WorkflowInstanceDetails
) -> WorkflowInstance:
    """Tells the store which payloads are ours, where the type of their workflow does not.

    All that our workflows send is ours, but for the result of a run with no parent of ours.
    """
    is_run, info = issubclass(details.defn.cls, DelegationWorkflow), details.info
    if not (is_run or info.workflow_type.startswith(names.PREFIX)):
        return instance
    is_root = is_run and names.LINK not in info.raw_memo
    # Weak, because a cycle would delay freeing the workflow.
    unmarked: Any = weakref.WeakMethod(instance.get_external_store_context)
    inside = weakref.ref(inner)

    def repeats(command: Any) -> bool:
        if command is None or command.command_type != _SCHEDULE:
            return False
        handle = vars(inside())["_pending_activities"].get(command.command_seq)
        return handle is not None and names.REPEATS in handle._input.headers

    def context_of(command: Any) -> StorageDriverStoreContext:
        context: StorageDriverStoreContext = unmarked()(command)
        is_public = is_root and command is not None and command.command_type == _COMPLETE
        target = {"namespace": info.namespace, **(vars(context.target) if context.target else {})}
        target |= {"repeats": repeats(command), "is_replay": vars(inside())["_is_replaying"]}
        return replace(context, target=store.Marked(**target, is_public=is_public))

    vars(instance)["get_external_store_context"] = context_of
    return instance


def _evictable(instance: WorkflowInstance, inner: Any) -> WorkflowInstance:
    """Keeps a workflow whose code will not end from holding up its worker.

    To evict a workflow, the SDK cancels its tasks and makes each call of theirs raise, until they
    have all ended. Code that swallows every exception in a loop never ends. Such a workflow is left
    where it stands: that costs its memory, where it would have cost a core and the shutdown.

    `inner` is the instance that runs the code. A sandbox has its own around that.
    """
    activate = instance.activate

    def activate_or_evict(act: WorkflowActivation) -> WorkflowActivationCompletion:
        if not any(job.HasField("remove_from_cache") for job in act.jobs):
            return activate(act)
        del vars(instance)["activate"]  # It makes a cycle, which would delay freeing the workflow.
        if not _ends(lambda: activate(act), inner):
            fields = {"run": instance.get_info().workflow_id}
            logger.warning(
                "the run's code swallows BaseException in a loop, so its memory cannot be freed",
                extra={"fields": fields},
            )
            # To free a coroutine is to resume it, on whatever thread the collector is running.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(instance))
        return WorkflowActivationCompletion()

    vars(instance)["activate"] = activate_or_evict
    return instance


def _ends(evict: Callable[[], object], inner: Any) -> bool:
    """It runs on a thread of its own, which can be given up."""
    ended: Future[bool] = Future()
    check = inner._assert_not_read_only

    # Every call to the SDK makes this check, and there the thread holds no lock. A profile
    # function would not do: in Python 3.11 it spins while another thread has a cancel pending.
    def halt_if_spinning(*arguments: Any, **options: Any) -> None:
        if time.thread_time() > _EVICTION_CPU_SECONDS:
            ended.set_result(False)
            threading.Event().wait()
        check(*arguments, **options)

    def run() -> None:
        vars(inner)["_assert_not_read_only"] = halt_if_spinning
        try:
            evict()
        except BaseException:  # Some tasks remain.
            ended.set_result(False)
        else:
            del vars(inner)["_assert_not_read_only"]
            ended.set_result(True)

    threading.Thread(target=run, daemon=True).start()
    return ended.result()


# Shorter ways to the same result. They apply to every worker in the process.


@cache
def _skip_needless_passes() -> None:
    """With a store, the SDK walks through each activation twice and each answer three times, and
    builds converters for every payload, though nearly all are too small to be stored.
    """
    bridge: Any = bridge_worker
    decode, encode = bridge.decode_activation, bridge.encode_completion
    marks = (
        _extstore._REFERENCE_ENCODING,
        _extstore._REFERENCE_MESSAGE_TYPE,
        _extstore._REFERENCE_MARKER_KEY.encode(),
    )

    async def decode_if_needed(act: Any, converter: DataConverter, **options: Any) -> Any:
        if converter.payload_codec is None:
            content = act.SerializeToString()
            if not any(mark in content for mark in marks):
                return _extstore.StorageOperationMetrics()
        return await decode(act, converter, **options)

    async def encode_if_needed(
        completion: WorkflowActivationCompletion, converter: DataConverter, **options: Any
    ) -> Any:
        if converter.payload_codec is None and (storage := converter.external_storage):
            parts = completion.successful.commands or [completion]
            if all(part.ByteSize() < storage.payload_size_threshold for part in parts):
                return _extstore.StorageOperationMetrics()
        return await encode(completion, converter, **options)

    bridge.decode_activation, bridge.encode_completion = decode_if_needed, encode_if_needed


@cache
def _shorten_type_checks() -> None:
    """The sandbox takes each `isinstance` through five calls, in case it is given a proxy.

    A framework that checks every message at every turn spends a quarter of a replay there.
    """
    proxy = _restrictions._RestrictedProxy

    class TypeCheck(_importer._ThreadLocalCallable[..., bool]):
        def __call__(self, value: Any, kind: Any, /) -> bool:
            if type(value) is proxy or type(kind) is proxy:
                return self.current(value, kind)
            return self.orig(value, kind)

    for name in ("isinstance", "issubclass"):
        _importer._get_thread_local_builtin(name).__class__ = TypeCheck
