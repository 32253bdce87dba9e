"""Makes the `@effect` calls of one attempt at a step, each only once its run has it on record.

A call may come from any thread or event loop, and the worker's own may be blocked by its caller.
So a call needs only Temporal to begin and to end. Only to wait for an undo, or for a person, does
it need the run's workflow to answer.
"""

import asyncio
import concurrent.futures
import contextlib
import itertools
import time
import traceback
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowQueryFailedError
from temporalio.exceptions import ApplicationError, CancelledError, ServerError
from temporalio.service import RPCError

from countermand.client import cancels, rpc
from countermand.client.history.attempts import find_pending
from countermand.client.repairs import orphans
from countermand.client.rpc import is_gone
from countermand.model import effect_calls, names
from countermand.model.effect_calls import EffectCall, End, Standing
from countermand.model.errors import UsageError, clip, describe
from countermand.model.inputs.durations import seconds
from countermand.model.messages import StepHeader
from countermand.model.questions import RecordedAnswer
from countermand.model.tracebacks import place_in
from countermand.saga.work.step import signature
from countermand.step import context, threads
from countermand.step.approvals import Approval, Request
from countermand.step.declarations import Declared, Effect
from countermand.step.effects import Arguments
from countermand.worker.steps import blocking
from countermand.worker.steps.overruns import Overrun, send_late

_QUERY_WAIT = timedelta(seconds=5)
_NO_ANSWER = (RPCError, WorkflowQueryFailedError)
"""A query fails on a worker that cannot replay the run, as during a bad deploy."""
_GLANCE, _LONGEST_PAUSE = 0.01, 2.0
_UNWANTED = "its caller stopped waiting"

Hook = Callable[[str, str], Coroutine[Any, Any, None]]
hook: ContextVar[Hook | None] = ContextVar("countermand.effect-hook", default=None)
"""For the cancel explorer. It gets `before` or `after`, and the call's key."""


@dataclass
class _Wait:
    key: str
    is_given_up: Callable[[], bool] = lambda: False
    """Whether its caller has stopped waiting for it."""

    @property
    def is_unwanted(self) -> bool:
        return self.is_given_up()


@dataclass(kw_only=True)
class _Call(_Wait):
    declared: Declared
    arguments: dict[str, Any]
    end: End | None = None
    """Once it has completed, or is reused."""

    @property
    def digest(self) -> str:
        return effect_calls.digest(self.declared.name, self.arguments)


class EffectCalls:
    def __init__(
        self,
        client: Client,
        step: StepHeader,
        overrun: Overrun,
        activities: Mapping[str | None, object],
        is_cancelled: Callable[[], bool],
    ) -> None:
        self.has_refused = False
        """It has raised the cancel."""
        self._client, self._step, self._overrun = client, step, overrun
        self._activities, self._is_cancelled = activities, is_cancelled
        self._info, self._loop = activity.info(), asyncio.get_running_loop()
        self._run = client.get_workflow_handle(
            self._info.workflow_id or "", run_id=self._info.workflow_run_id
        )
        self._numbers = itertools.count(1)
        self._itself = [step.function]
        self._under_way: dict[object, _Call] = {}
        self._standing = dict(step.standing)
        """By digest, what is left of each call that failed and was not undone."""
        self._interruptible: set[Callable[[], object]] = set()

    async def after_earlier_attempts(self) -> None:
        """Return once their calls have been undone. Raises if one cannot be."""
        standing = Standing(is_busy=True)
        with contextlib.suppress(*_NO_ANSWER):  # It is then asked again below.
            standing = await self._ask(None)
        if standing.is_busy:
            await self._signal(self._message(None))
            standing = await self._until_settled(None)
            if standing.is_cancelled:
                raise self._refusal()
        if standing.left is not None:
            ended = f"an attempt did not complete{await self._last_error()}"
            why = f"{ended}, and it is not tried again, for {standing.left}"
            raise ApplicationError(why, non_retryable=True)

    async def _last_error(self) -> str:
        """That of the attempt before, in brackets. Temporal tells the run only of this one's."""
        with contextlib.suppress(RPCError):
            pending = find_pending(await self._run.describe(), self._info.activity_id)
            if pending is not None and pending.HasField("last_failure"):
                error = await self._client.data_converter.decode_failure(pending.last_failure)
                if isinstance(error, ServerError):  # It wraps one that it has shortened.
                    error = error.cause or error
                return f" ({clip(getattr(error, 'message', None) or str(error), 500)})"
        return ""

    def interrupt(self) -> None:
        for cancel in self._interruptible.copy():
            cancel()

    async def call(self, declared: Declared, given: Arguments) -> Any:
        if self._is_the_step(declared):
            return declared.finished(await declared.function(*given.args, **given.kwargs))
        call = self._new_call(declared, given)
        with self._counted(call):
            # In a task of its own, so that no cancel can come between the call and its record.
            acting: list[asyncio.Task[Any]] = []
            recorded = asyncio.create_task(self._record(call, given, acting))
            cancel = None
            while not recorded.done():
                try:
                    await asyncio.wait([recorded])
                except asyncio.CancelledError as error:
                    cancel, call.is_given_up = error, lambda: True
                    is_awaited = declared.effect.on_cancel == "wait" and self._is_cancelled()
                    if acting and (not is_awaited or self._overrun.is_timed_out()):
                        acting[0].cancel()
            if not call.is_unwanted:
                self._undo_if_its_thread_drops(call, recorded.result())
                return self._unless_interrupted(recorded.result())
            recorded.cancelled() or recorded.exception()  # Or asyncio would log it as unseen.
            if call.end is not None:
                await threads.outlast({asyncio.create_task(self._dropped(call, call.end))})
            raise cancel or self._refusal(call)

    def call_sync(self, declared: Declared, given: Arguments) -> Any:
        if self._is_the_step(declared):
            return declared.finished(declared.function(*given.args, **given.kwargs))
        call = self._new_call(declared, given)
        try:
            # Temporal ends a synchronous activity by raising in its thread, at any instruction.
            with self._counted(call), activity.shield_thread_cancel_exception():
                result = self._record_sync(call, given)
                if call.end is not None and call.is_unwanted:
                    blocking.wait(self._dropped(call, call.end))
                    raise self._refusal(call)  # It is undone, so its thread must not go on from it.
                self._undo_if_its_thread_drops(call, result)
        except CancelledError:
            if not self._is_cancelled():
                raise
            # Temporal's is an Exception, which an agent would pass to its model as a tool's error.
            raise self._refusal() from None
        return self._unless_interrupted(result)

    def _undo_if_its_thread_drops(self, call: _Call, result: Any) -> None:
        """The call stays under way while its result is on the way to the code that waits for it."""
        if (thread := threads.awaited()) is None or (end := call.end) is None:
            return
        counted = contextlib.ExitStack()
        counted.enter_context(self._counted(call))

        async def follow() -> None:
            with counted:
                if await thread.drops(result) and not self._is_cancelled():
                    await self._dropped(call, end)

        asyncio.run_coroutine_threadsafe(follow(), self._loop)

    def _record_sync(self, call: _Call, given: Arguments) -> Any:
        declared, timeout = call.declared, call.declared.effect.timeout
        if not blocking.wait(self._begin(call, given)):
            return None
        if call.end is not None:
            return declared.from_record(call.end.result)
        try:
            if hook.get():
                blocking.wait(_pass("before", call))
            began = time.monotonic()
            with context.keyed(call.key):
                result = declared.finished(declared.function(*given.args, **given.kwargs))
            if timeout is not None and time.monotonic() - began > seconds(timeout):
                raise _timed_out(declared)
            if hook.get():
                blocking.wait(_pass("after", call))
        except BaseException as error:
            blocking.wait(self._failed(call, error))
            raise
        blocking.wait(self._completed(call, result))
        return result

    def _unless_interrupted(self, result: Any) -> Any:
        """A step's cancel does not reach its threads, where a loop would ask its model again."""
        is_outermost = context.effect_key.get() is None
        if is_outermost and self._step.on_cancel == "interrupt" and self._is_cancelled():
            raise self._refusal()
        return result

    def _is_the_step(self, declared: Declared) -> bool:
        """A step may stand for one call of this function, which is then not recorded again."""
        undo = declared.effect.undo
        if undo is not None and self._activities.get(name := signature(undo).name) != undo:
            raise UsageError(
                f"{declared.name} was not run: this worker does not serve its undo as {name!r}; "
                "define that at the top of a module which it serves, under a name of its own"
            )
        with contextlib.suppress(ValueError):
            self._itself.remove(declared.id)
            return True
        return False

    def _new_call(self, declared: Declared, given: Arguments) -> _Call:
        if declared.effect.irreversible and self._step.is_contender:
            raise UsageError(
                f"{declared.name} is irreversible, so it cannot be part of a race or a quorum, "
                "whose losers are undone; run it once the winner is known"
            )
        call = _Call(self._new_key(), declared=declared, arguments=declared.arguments(given))
        if (thread := threads.awaited()) is not None:
            call.is_given_up = lambda: thread.is_given_up
        return call

    def _new_key(self) -> str:
        attempt = f"{(self._info.workflow_run_id or '')[-8:]}-{self._info.attempt}"
        return f"{self._step.key}.{attempt}-{next(self._numbers)}"

    @contextlib.contextmanager
    def _counted(self, call: _Call) -> Iterator[None]:
        """The attempt has not ended until this call has, wherever it runs."""
        ended: concurrent.futures.Future[None] = concurrent.futures.Future()
        waited = asyncio.wrap_future(ended, loop=self._loop)
        waited.add_done_callback(self._overrun.threads.discard)
        self._overrun.threads.add(waited)
        self._under_way[ended] = call
        try:
            yield
        finally:
            del self._under_way[ended]
            ended.set_result(None)

    async def _record(self, call: _Call, given: Arguments, acting: list[asyncio.Task[Any]]) -> Any:
        if not await self._begin(call, given):
            return None
        if call.end is not None:
            return call.declared.from_record(call.end.result)
        own_threads: threads.Threads = set()
        with context.keyed(call.key), threads.tracked(own_threads):
            acting.append(task := asyncio.create_task(_act(call, given)))

        def cancel() -> None:
            self.has_refused = True
            task.get_loop().call_soon_threadsafe(task.cancel)

        if call.declared.effect.on_cancel == "interrupt":
            self._interruptible.add(cancel)
        try:
            result = await task
        except BaseException as error:
            await threads.outlast(own_threads)
            await self._failed(call, error)
            raise
        finally:
            self._interruptible.discard(cancel)
        await self._completed(call, result)
        return result

    async def _begin(self, call: _Call, given: Arguments) -> bool:
        """Raises the cancel, unless the call is in the run's history and is still wanted.

        False if a person has declined it, and the run goes on.
        """
        declared, parent = call.declared, {"parent": context.effect_key.get()}
        # A thread cannot be ended, so its caller may be trying again before its call is undone.
        while parent["parent"] is None and not call.is_unwanted and not self._is_over():
            if not any(each.is_unwanted for each in list(self._under_way.values())):
                break
            await asyncio.sleep(_GLANCE)
        self._refuse_a_repeat(call)
        request = given.request(declared, call.arguments)
        if request is not None and request.is_needed(given.arguments):
            given.take(await self._approval(request, call))
            if given.declined:
                return False
            call.arguments = declared.arguments(given)
            self._refuse_a_repeat(call)
        try:
            await self._announce(call.key, declared.entry(call.arguments) | parent)
            reused = await self._ask_first(call) if self._step.asks_first else None
            # Only now: if the attempt still counts, any later one will find this call.
            if not await self._is_wanted(await self._run.describe()) or call.is_unwanted:
                raise self._refusal(call)
        except BaseException:
            may_be_reused = self._step.asks_first and call.is_unwanted and not self._is_over()
            await (self._dropped if may_be_reused else self._end)(call, End(phase="unsent"))
            raise
        call.end = reused
        return True

    def _refuse_a_repeat(self, call: _Call) -> None:
        if left := self._standing.get(call.digest):
            raise UsageError(effect_calls.refusal(call.declared.name, left))

    async def approve(self, request: Request) -> Approval:
        wait = _Wait(self._new_key())
        asking = asyncio.create_task(self._approval(request, wait))
        try:
            return await asyncio.shield(asking)
        except asyncio.CancelledError:
            wait.is_given_up = lambda: True
            await asyncio.wait([asking])  # It withdraws the question.
            raise

    async def _approval(self, request: Request, wait: _Wait) -> Approval:
        place = {"kind": "question", "name": "approval", "phase": "waiting"}
        key, objection = f"{wait.key}.approval", None
        while True:
            entry = {**place, "parent": context.effect_key.get(), **request.question(objection)}
            await self._announce(key, entry)
            standing = await self._until_settled(key, wait)
            if standing.is_cancelled or standing.answer is None:
                raise self._refusal()
            answer = RecordedAnswer.model_validate(standing.answer)
            if answer.value != "yes" and request.effect.on_decline == "cancel":
                raise self._refusal()
            try:
                return request.decided(answer)
            except UsageError as error:  # It fits the schema, and not a validator of the user's.
                key, objection = f"{self._new_key()}.approval", str(error)

    async def _ask_first(self, call: _Call) -> End | None:
        """Wait until the run has a result for it, or has undone what it must not come before."""
        asked = self._message(call.key, asks_first=True)
        while not (self._is_over() or call.is_unwanted):
            with contextlib.suppress(*_NO_ANSWER):
                if (standing := await self._query(asked)).is_cancelled:
                    break
                if standing.end is not None and standing.end.phase == "unsent":
                    raise UsageError(standing.end.error)
                if not standing.is_queued:
                    return standing.end
            await asyncio.sleep(5 * _GLANCE)
        raise self._refusal(call)

    async def _announce(self, key: str, entry: dict[str, Any]) -> None:
        if self._is_over():
            raise self._refusal()
        await self._signal(self._message(key, entry=entry))

    def _is_over(self) -> bool:
        return self.has_refused or self._is_cancelled() or self._overrun.is_over()

    async def _is_wanted(self, run: WorkflowExecutionDescription) -> bool:
        pending, status = find_pending(run, self._info.activity_id), await cancels.status_of(run)
        return (
            pending is not None
            and pending.attempt == self._info.attempt
            and pending.state == PendingActivityState.PENDING_ACTIVITY_STATE_STARTED
            and run.close_time is None
            and status.state != "canceling"
            and await cancels.standing(run) != "already-canceling"
            and not self._is_over()
        )

    def _refusal(self, call: _Wait | None = None) -> asyncio.CancelledError:
        """A call that only its own caller gave up says nothing of the rest of the attempt."""
        is_own = (call is not None and call.is_unwanted) or self._overrun.is_timed_out()
        self.has_refused |= not is_own
        return asyncio.CancelledError()

    async def _completed(self, call: _Call, returned: object) -> None:
        end = End(phase="completed", result=call.declared.result(returned))
        end.is_exact = call.declared.is_exact(end.result, returned)
        call.end = end
        if not call.is_unwanted:
            await self._end(call, end)

    async def _dropped(self, call: _Call, end: End) -> None:
        """Its caller takes it for a failure."""
        end.error = None if self._is_cancelled() else _UNWANTED
        await self._undone(call, end)

    async def _failed(self, call: _Call, error: BaseException) -> None:
        had_no_effect = isinstance(error, context.NoEffect) and error.call == call.key
        why = clip(error.message) if isinstance(error, ApplicationError) else describe(error)
        end = End(phase="unsent" if had_no_effect else "failed", error=why)
        end.error_at = place_in("".join(traceback.format_tb(error.__traceback__)))
        await self._undone(call, end)

    async def _undone(self, call: _Call, end: End) -> None:
        await self._end(call, end)
        if (standing := await self._until_settled(call.key)).is_cancelled:
            raise self._refusal()
        if standing.left is not None:
            self._standing[call.digest] = standing.left

    async def _end(self, call: _Call, end: End) -> None:
        message = self._message(call.key, end=end)
        await send_late(self._client, self._run.id, names.EFFECT, message.plain())

    def _message(self, key: str | None, **fields: Any) -> EffectCall:
        began = self._info.started_time.timestamp()
        return EffectCall(step=self._step.key, attempt=began, key=key, **fields)

    async def _signal(self, message: EffectCall) -> None:
        try:
            await self._run.signal(names.EFFECT, message.plain())
        except RPCError as error:
            if is_gone(error):
                raise self._refusal() from None
            raise

    async def _ask(self, key: str | None) -> Standing:
        return await self._query(self._message(key))

    async def _query(self, asked: EffectCall) -> Standing:
        answer = await self._run.query(
            names.EFFECT_STANDING, asked.plain(), rpc_timeout=_QUERY_WAIT
        )
        return Standing.model_validate(answer)

    async def _until_settled(self, key: str | None, call: _Wait | None = None) -> Standing:
        began = time.monotonic()
        while not self._is_over():
            if call is not None and call.is_unwanted:
                await send_late(self._client, self._run.id, names.EFFECT, self._withdrawal(key))
                raise self._refusal(call)
            with contextlib.suppress(*_NO_ANSWER):
                if not (standing := await self._ask(key)).is_busy or standing.is_cancelled:
                    return standing
            await asyncio.sleep(min(_GLANCE + (time.monotonic() - began) / 8, _LONGEST_PAUSE))
        return Standing(is_cancelled=True)

    def _withdrawal(self, key: str | None) -> dict[str, Any]:
        return self._message(key, end=End(phase="failed", error=_UNWANTED)).plain()


class NoStep:
    """For any other activity. Its calls are plain, unless it works for a run all the same."""

    def __init__(self, client: Client) -> None:
        self._client, self._info = client, activity.info()

    async def call(self, declared: Declared, given: Arguments) -> Any:
        await self._refuse_below_a_run(declared.name, declared.effect)
        return await declared.function(*given.args, **given.kwargs)

    def call_sync(self, declared: Declared, given: Arguments) -> Any:
        blocking.wait(self._refuse_below_a_run(declared.name, declared.effect))
        return declared.function(*given.args, **given.kwargs)

    async def approve(self, request: Request) -> Approval:
        await self._refuse_below_a_run(request.tool, request.effect)
        return Approval(request.arguments)

    async def _refuse_below_a_run(self, name: str, effect: Effect) -> None:
        id, execution = self._info.workflow_id, self._info.workflow_run_id
        while id is not None and not effect.read_only:
            if (run := await rpc.describe(self._client, id, execution)) is None:
                return
            if orphans.is_ours(run):
                raise context.NoEffect(
                    f"{name} was not run: it was called below a plain child workflow of "
                    f"{run.id}, which could not undo it; make that workflow a @delegation"
                )
            id, execution = run.parent_id, run.parent_run_id


async def _act(call: _Call, given: Arguments) -> Any:
    timeout = call.declared.effect.timeout
    await _pass("before", call)
    try:
        async with asyncio.timeout(None if timeout is None else seconds(timeout)) as limit:
            result = await call.declared.function(*given.args, **given.kwargs)
    except TimeoutError as error:
        raise (_timed_out(call.declared) if limit.expired() else error) from error.__cause__
    call.declared.finished(result)
    await _pass("after", call)
    return result


async def _pass(moment: str, call: _Call) -> None:
    if (explorer := hook.get()) is not None:
        await explorer(moment, call.key)


def _timed_out(declared: Declared) -> TimeoutError:
    limit = seconds(declared.effect.timeout)
    return TimeoutError(f"{declared.name} took longer than its timeout of {limit:g}s")
