"""Runs the user's code in a scope: the whole delegation, or a branch of it."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.exceptions import ActivityError

from countermand.model.entry import Entry
from countermand.model.errors import CountermandError, WorkFailed, describe
from countermand.model.messages import SUPERSEDED
from countermand.model.tracebacks import place_in
from countermand.model.values import Reason
from countermand.saga.run import RunState
from countermand.saga.scheduler import explain
from countermand.saga.scopes import current, in_library
from countermand.saga.work.base import Work

T = TypeVar("T")


def run_code(
    run: RunState,
    scope: Entry,
    body: Callable[[], Awaitable[object]],
    ended: Callable[[BaseException | None], object] = lambda error: None,
) -> None:
    """Run `body` as the code of `scope`, whose phase then says how it ended."""
    ledger = run.ledger

    async def main() -> None:
        current.set(scope)
        in_library.set(False)
        try:
            await body()
        except SystemExit as error:
            raise RuntimeError(f"the delegation called exit({error.code!r})") from None
        finally:
            run.scopes.closed.add(scope.key)
        # Nothing outlives its scope: what the code started and did not await is wound down.
        members = ledger.children(scope)
        for stray in members:
            if not stray.succeeded and (stray.live or not stray.is_raw):
                run.scheduler.abandon(
                    stray, Reason(code=SUPERSEDED, note="its scope returned without it")
                )
        await run.scheduler.until(
            lambda: scope.reason or not any(map(ledger.is_unwinding, members))
        )

    def done(task: asyncio.Future[Any]) -> None:
        del run.scheduler.stoppers[scope.key], run.scopes.tasks[scope.key]
        error = None if task.cancelled() else task.exception()
        if error is not None and not isinstance(error, CountermandError):
            workflow.logger.warning("delegation code raised an exception", exc_info=error)
        if error is not None and not isinstance(error, WorkFailed):
            ledger.change(scope, error_at=_place_of(error))
        if scope.reason is not None:
            ledger.move(scope, "canceled", error=scope.error or (error and describe(error)))
        elif task.cancelled():
            ledger.move(
                scope, "failed", error="CancelledError was raised, but nothing cancelled it"
            )
        else:
            why = error and (explain if isinstance(error, ActivityError) else describe)(error)
            ledger.move(scope, "failed" if error else "completed", error=why)
        ended(error)

    ledger.move(scope, "running")
    task = run.scopes.tasks[scope.key] = run.scheduler.follow(main(), done)
    run.scheduler.stoppers[scope.key] = task.cancel


def _place_of(error: BaseException) -> str | None:
    """No source file is read, which workflow code may not do."""
    frames = traceback.walk_tb(error.__traceback__)
    return place_in("\n".join(f'File "{f.f_code.co_filename}", line {n}' for f, n in frames))


class BranchWork(Work[T]):
    def __init__(
        self, run: RunState, body: Callable[[], Awaitable[T]], name: str | None, default_name: str
    ) -> None:
        self._body = body
        super().__init__(run, name, default_name, kind="branch", target=default_name)

    def _start(self) -> None:
        async def body() -> None:
            self._result: T = await self._body()

        def ended(error: BaseException | None) -> None:
            self._cause = error

        run_code(self._run, self._entry, body, ended)

    def _value(self) -> T:
        return self._result
