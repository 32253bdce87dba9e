"""Saga: all that a delegation's code can do."""

import asyncio
from collections.abc import Awaitable, Callable, Generator, Sequence
from decimal import Decimal
from typing import Any, NoReturn, TypedDict, TypeVar, Unpack, overload

from temporalio.common import RetryPolicy

from countermand.model import names
from countermand.model.calls import OnCancel, OnStepCancel
from countermand.model.errors import StepFailed, UsageError, clip
from countermand.model.inputs.durations import Duration
from countermand.model.messages import DEADLINE_EXCEEDED
from countermand.model.names import check_name
from countermand.model.questions import APPROVAL, OnDecline, check_on_decline
from countermand.model.states import ENDED
from countermand.model.transcript import Chunk
from countermand.model.values import Reason, Reply, Spend, Undo, checked_parts, spend_of
from countermand.saga.delegation import Delegation
from countermand.saga.raw.declared import Declaration
from countermand.saga.run import RunState
from countermand.saga.work.agent import TaskWork
from countermand.saga.work.awaiting import must_be_awaited
from countermand.saga.work.base import Giving, Work, time_limit
from countermand.saga.work.branch import BranchWork
from countermand.saga.work.child import ChildWork
from countermand.saga.work.continuing import ask_to_continue
from countermand.saga.work.group import GroupWork
from countermand.saga.work.question import AnswerType, QuestionWork, reason_for
from countermand.saga.work.step import NO_ARGUMENT, StepWork

A = TypeVar("A")
R = TypeVar("R")


class _UndoOptions(TypedDict, total=False):
    name: str | None
    wait_for_clean: bool
    independent: bool
    timeout: Duration | None
    undo_timeout: Duration | None
    undo_attempts: int | None
    host: str | None


class _StepOptions(_UndoOptions, total=False):
    irreversible: bool
    read_only: bool
    retry_policy: RetryPolicy | None
    heartbeat_timeout: Duration | None
    on_cancel: OnStepCancel


class _DeclaredOptions(TypedDict, total=False):
    undo: Callable[..., object] | None
    input: Any
    result_key: str | None
    irreversible: bool
    read_only: bool
    undeclared: bool
    function: Callable[..., object] | None
    failure_in: Callable[[Any], str | None] | None
    retry_policy: RetryPolicy | None
    wait_for_clean: bool
    independent: bool
    on_cancel: OnStepCancel
    timeout: Duration | None
    max_silence: Duration | None
    undo_timeout: Duration | None
    undo_attempts: int | None


class _TaskOptions(_UndoOptions, total=False):
    default_name: str | None
    read_only: bool
    irreversible: bool
    undeclared: bool
    on_cancel: OnCancel
    context_id: str | None
    cwd: str | None


class Done:
    """The call has taken effect already. Awaiting it is allowed, and does nothing."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


class Saga:
    """A delegation's handle on its run. Each call acts in the scope whose code makes it.

    Work does nothing until it is awaited. If you forget the `await`, the run fails before anything
    further starts, and the error names the line.
    """

    def __init__(self, run: RunState) -> None:
        self._run = run

    @property
    def id(self) -> str:
        """The run's id."""
        return self._run.root.owner

    @property
    def principal(self) -> str | None:
        """Who started the run's tree."""
        return self._run.options.principal

    @property
    def labels(self) -> dict[str, str]:
        """The labels that the run's tree was started with."""
        return dict(self._run.options.labels)

    # Work.

    @overload
    def step(
        self,
        activity: Callable[[A], Awaitable[R]],
        arg: A,
        *,
        undo: Callable[[Undo[A, R]], object] | None = None,
        **options: Unpack[_StepOptions],
    ) -> Work[R]: ...
    @overload
    def step(
        self,
        activity: Callable[[A], R],
        arg: A,
        *,
        undo: Callable[[Undo[A, R]], object] | None = None,
        **options: Unpack[_StepOptions],
    ) -> Work[R]: ...
    @overload
    def step(
        self,
        activity: Callable[[], Awaitable[R]],
        *,
        undo: Callable[[Undo[None, R]], object] | None = None,
        **options: Unpack[_StepOptions],
    ) -> Work[R]: ...
    @overload
    def step(
        self,
        activity: Callable[[], R],
        *,
        undo: Callable[[Undo[None, R]], object] | None = None,
        **options: Unpack[_StepOptions],
    ) -> Work[R]: ...
    def step(
        self,
        activity: Callable[..., Any],
        arg: Any = NO_ARGUMENT,
        *,
        undo: Callable[..., Any] | None = None,
        **options: Unpack[_StepOptions],
    ) -> Work[Any]:
        """Run one activity. If the run unwinds, `undo` runs, even if the step raised.

        Keyword Args:
            undo: An activity that takes an `Undo`. If it returns a `Part` with a `filename`, that
                becomes an artifact.
            read_only: The step changes nothing, so its effect is `none` however it ends.
            irreversible: It has no undo, and one attempt unless you give a `retry_policy`. Its
                result is an artifact. If it fails, the run is not clean.
            timeout: For each attempt, 60 s by default. The worker then cancels the attempt.
            retry_policy: Temporal's. By default there are 3 attempts.
            undo_timeout: For each attempt at the undo, 30 s by default.
            undo_attempts: 5 by default. The run then settles unclean, and its follow-up goes on
                trying. A non-retryable `ApplicationError` waits for a person.
            on_cancel: By default a cancel waits for the step. `"interrupt"` ends it at once, and
                keeps its output and spend.
            heartbeat_timeout: A step that heartbeats is asked to stop at a cancel.
            independent: Its undo may run beside others that say so too, up to 20 at once.
            wait_for_clean: Hold the undo until all later work in its scope has stopped and been
                undone.
            name: By default the activity's, numbered when repeated.
            host: Run it and its undo on the host that `host()` gave.
        """
        _check_options("step", options, _StepOptions)
        return StepWork(self._run, activity, arg, undo=undo, **options)

    def as_step(
        self, name: str, matching: str = "*", **options: Unpack[_DeclaredOptions]
    ) -> Declaration:
        """Within this block, each activity whose type is `matching` is a step called `name`.

        It is for activities that other code starts. With `async with`, a cancel is raised on entry.
        It takes the options of `step` that say how work is run and undone, and these:

        Keyword Args:
            input: What the undo gets as its input, and what a resume compares.
            result_key: The part of the activity's result that the undo gets, with dots between
                keys.
            failure_in: Given the activity's result, it gives a text if that is no success. The step
                then fails, and is undone.
            max_silence: In seconds. The step is given up once its worker has been silent so long.
            undeclared: It has one attempt, and reads `unknown` once it is wound down.
            function: The step is one call of this `@effect` function, which is not recorded again.
        """
        _check_options("as_step", options, _DeclaredOptions)
        return Declaration(self._run, name, matching, **options)

    @overload
    def delegate(
        self,
        target: str,
        message: A,
        /,
        *,
        undo: Callable[[Undo[A, Reply]], object] | dict[str, Any] | None = None,
        **options: Unpack[_TaskOptions],
    ) -> Work[Reply]: ...
    @overload
    def delegate(
        self,
        target: Delegation[A, R],
        input: A = ...,
        /,
        *,
        name: str | None = None,
        adopt: bool | None = None,
        on_cancel: OnCancel = "cancel",
        timeout: Duration | None = None,
    ) -> Work[R]: ...
    def delegate(self, target: Any, value: Any = None, /, **options: Any) -> Work[Any]:
        """Hand work to an agent from the config, or to another delegation.

        An agent takes text, JSON data or a list of `Part`s, and gives a `Reply`. It also takes the
        options of `step` that are about its undo. A delegation gives its result, and runs under the
        id `PARENT/NAME`, whose end is a hash past 255 bytes.

        Keyword Args:
            undo: For an agent: an activity that takes `Undo[message, Reply]`, or a dict to send to
                the same agent. It is held while the agent may still be working.
            on_cancel: `"cancel"` stops the child. `"finish"` waits for it until the grace ends.
                `"detach"` leaves it running, with no undo; ACP agents and Agno refuse that.
            timeout: After this long the child is stopped, and fails.
            name: Its name in the Outcome. Use `default_name` if calls may share one.
            context_id: An earlier reply's, to go on with the same agent.
            cwd: A coding agent's folder.
            adopt: For a delegation. With False, its work stands once it has completed, unless it
                loses a race.
        """
        options["timeout"] = time_limit("timeout", options.get("timeout"))
        if isinstance(target, str):
            value = options.pop("message", value)
            _check_options("delegate", options.keys() - {"undo"}, _TaskOptions)
            return TaskWork(self._run, target, value, **options)
        if not hasattr(target, "workflow"):
            raise UsageError(
                f"delegate() takes an agent's name or a @delegation, not {clip(repr(target), 80)}"
            )
        value = options.pop("input", value)
        if unknown := options.keys() - {"name", "adopt", "on_cancel", "timeout"}:
            raise UsageError(f"a child delegation takes no {min(unknown)}=; it has its own steps")
        if options.get("adopt") and options.get("on_cancel") == "detach":
            raise UsageError("detached work is left running, so its undos cannot be adopted")
        return ChildWork(self._run, target, value, **options)

    @overload
    def branch(
        self, function: Callable[["Saga", A], Awaitable[R]], arg: A, *, name: str | None = None
    ) -> Work[R]: ...
    @overload
    def branch(
        self, function: Callable[["Saga"], Awaitable[R]], *, name: str | None = None
    ) -> Work[R]: ...
    def branch(
        self, function: Callable[..., Any], arg: Any = NO_ARGUMENT, *, name: str | None = None
    ) -> Work[Any]:
        """Run `function(saga, arg)` as a scope of its own, inside this workflow.

        If it succeeds, its undos pass to the scope around it.
        """
        if not callable(function):
            raise UsageError("branch() takes an async function and its argument, not a call of it")
        arguments = (Saga(self._run),) if arg is NO_ARGUMENT else (Saga(self._run), arg)
        default = getattr(function, "__name__", "branch").strip("<>")
        return BranchWork(self._run, lambda: function(*arguments), name, default)

    @overload
    def gather(self, *work: Giving[R], limit: int | None = None) -> Work[list[R]]: ...
    @overload
    def gather(self, *work: Work[Any], limit: int | None = None) -> Work[list[Any]]: ...
    def gather(self, *work: Any, limit: int | None = None) -> Work[Any]:
        """All the results, in order. If one fails, all are stopped and undone, and it is raised.

        `limit` is how many run at once, and holds for their undos too.
        """
        return GroupWork(
            self._run, "gather", work, need=len(work), limit=limit, value=lambda r: [*r.values()]
        )

    def race(self, *work: Work[R]) -> Work[R]:
        """The first success, once the others have been stopped and undone."""
        return GroupWork(
            self._run, "race", work, need=1, limit=None, value=lambda r: next(iter(r.values()))
        )

    def quorum(self, n: int, *work: Work[R], limit: int | None = None) -> Work[dict[str, R]]:
        """The first `n` successes by name, once the others have been stopped and undone."""
        return GroupWork(self._run, "quorum", work, need=n, limit=limit, value=dict)

    # Reporting. These work in a cancelled scope too, so that a `finally` can save what it has.

    def emit(self, name: str, value: object, *, complete: bool = True) -> Done:
        """Publish an artifact: text, JSON data, bytes, or parts."""
        ledger, scope = self._run.ledger, self._run.scope()
        chunk = Chunk(
            id=str(len(ledger.transcript(scope))),
            name=check_name(name, slashes=True),
            parts=checked_parts("an artifact", value),
            complete=complete,
        )
        ledger.publish(scope, self._run.scheduler.recorded.emitted(scope, chunk))
        return Done()

    def progress(self, text: str) -> Done:
        """Tell those who watch the run how it is going."""
        self._run.ledger.publish(self._run.scope(), progress=clip(str(text)))
        return Done()

    def spend(self, usd: Decimal | float | str | None = None, tokens: int | None = None) -> Done:
        """Count a cost against the budget of this run and of its ancestors."""
        amount, scope = spend_of(usd, tokens), self._run.scope()
        for each in self._run.hooks:
            amount = each.to_count(amount)
        self._run.ledger.change(scope, spend=(scope.spend or Spend()) + amount)
        self._run.check_budget()
        return Done()

    # People.

    @must_be_awaited
    async def ask(
        self,
        question: str,
        *,
        timeout: Duration | None = None,
        choices: Sequence[str] = (),
        name: str | None = None,
        type: Any = None,
    ) -> Any:
        """Wait for a person's answer. Raises StepFailed if the time runs out.

        With a `type`, it gives a value of that type, and an answer that does not fit is refused.
        """
        takes = None if type is None else AnswerType(type)
        answer = await QuestionWork(
            self._run,
            question,
            name=name,
            choices=list(choices),
            timeout=time_limit("timeout", timeout),
            check=takes.value_of if takes else None,
            **({"answer_schema": takes.schema} if takes else {}),
        )
        return takes.value_of(answer) if takes else answer.value

    @must_be_awaited
    async def approve(
        self,
        question: str,
        *,
        timeout: Duration | None = None,
        name: str | None = None,
        on_decline: OnDecline = "cancel",
    ) -> bool:
        """Wait for a yes. A no, or no answer in time, cancels the run; after a commit, fails it.

        With `on_decline="continue"`, either gives False instead.
        """
        run, limit = self._run, time_limit("timeout", timeout)
        check_on_decline(on_decline)
        try:
            answer = await QuestionWork(run, question, name=name, choices=APPROVAL, timeout=limit)
        except StepFailed as failure:
            reason = Reason(code=DEADLINE_EXCEEDED, note=f"{failure.name}: {failure.detail}")
        else:
            if answer.value == "yes":
                return True
            reason = reason_for(question, answer)
        if on_decline == "continue":
            return False
        run.decline(reason)
        raise run.scopes.cancel_for(run.scope())

    # The token.

    @property
    def cancelling(self) -> bool:
        """Whether this scope has been cancelled. Once true, it stays true."""
        if (scope := self._run.scope()).reason is not None:
            self._run.scopes.aware.add(scope.key)
        return scope.reason is not None

    def checkpoint(self) -> Done:
        """Raise the cancel, if there has been one."""
        if self.cancelling:
            raise asyncio.CancelledError
        return Done()

    @must_be_awaited
    async def commit(self) -> None:
        """Pass the point of no return: from here on, a cancel is recorded and changes nothing.

        It raises inside a branch, or while other work is live. If the run fails afterwards, it
        unwinds only if nothing can have acted since. Otherwise the earlier undos are held.
        """
        run = self._run
        await run.before_end()
        await run.scheduler.until(lambda: True)  # Take in all that has arrived, a cancel above all.
        scope = await run.enter()
        if scope is not run.root:
            raise UsageError("commit() is for the whole delegation; call it outside the branch")
        if run.is_contender(scope):
            raise UsageError(
                "commit() cannot be part of a race or a quorum, whose losers are undone"
            )
        live = [
            run.ledger.path(entry)
            for entry in run.ledger.entries.values()
            if entry.phase not in ENDED
            and entry.kind != "group"
            and entry.on_cancel != "detach"
            and not entry.is_raw
            and entry is not scope
        ]
        if live:
            raise UsageError(f"commit() needs all work to have ended, but {live[0]} has not")
        if not scope.is_committed:
            run.ledger.change(scope, committed=run.scopes.count + 1)

    @must_be_awaited
    async def continue_as_new(self, input: Any = None, *, upgrade: bool = False) -> NoReturn:
        """Start the delegation's function again with this input, in a new history.

        It is the same run: it keeps its id, its ledger with all that it owes, and its deadline.
        With `upgrade`, a pinned run goes on in the current version, and is then pinned to that.

        Call it outside any branch, once all work has ended. No `finally` runs, and local variables
        are gone. Names stay taken.
        """
        await ask_to_continue(self._run, input, upgrade)

    @must_be_awaited
    async def host(self) -> str:
        """The name of a host that has a worker. Give it as `host=` to work that shares a disk."""
        await self._run.enter()
        return str(await self._run.scheduler.control(names.FIND_HOST, None))


def _check_options(call: str, given: Any, known: Any) -> None:
    if unknown := set(given) - known.__optional_keys__:
        raise UsageError(f"{call}() has no option {min(unknown)}=")
