"""`explore`: learns a delegation's points, then tries each."""

import asyncio
import contextlib
import inspect
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from temporalio.worker import Worker

from countermand.client.client import Client
from countermand.model.errors import UsageError, describe
from countermand.model.inputs.durations import Duration, seconds
from countermand.model.outcome import Outcome, faults
from countermand.ops.local_server import LocalTemporal, local_temporal
from countermand.saga.delegation import Delegation
from countermand.settings.config import ConfigSource, load
from countermand.testing.explorer.explored_run import ExploredRun
from countermand.testing.explorer.hooks import HookedPlugin, Hooks
from countermand.testing.explorer.points import (
    RESUME,
    UNDISTURBED,
    BrokenPoint,
    Exploration,
    Point,
    Site,
    points_at,
)
from countermand.worker.discovery import Plugin, Source, discover
from countermand.worker.serve import connect_for


async def explore(
    delegation: Delegation[Any, Any],
    input: Any = None,
    *,
    check: Callable[[Outcome], object],
    reset: Callable[[], object] = lambda: None,
    answers: Mapping[str, Any] | None = None,
    only: str | None = None,
    resume: bool = False,
    config: ConfigSource = None,
    temporal: LocalTemporal | None = None,
    timeout: Duration = 60,
    plugins: Sequence[Plugin] = (),
) -> Exploration:
    """Run `delegation` with a cancel, and with a failure, at each of its points in turn.

    `reset` is called before each run and `check` after it; either may be async. Raises BrokenPoint
    at the first run that does not settle in `timeout`, is not clean, or makes `check` raise or
    return False. `only` is the name of the one point to run.

    With `resume`, each point has a cancel that keeps all instead. The run is then resumed and must
    complete, so `check` holds the world to what it asks of an undisturbed run.

    A point has a name such as `fail after step east/charge`. One that its run did not come to, as
    in a race's loser, is listed in `missed`. `answers` is by the paths of questions, and an
    approval gets a yes unless it is named. With no `temporal`, a server is started. An async step
    must not block the event loop while it waits for an effect call.
    """
    if not isinstance(delegation, Delegation):
        raise UsageError(f"explore() takes a @delegation itself, not {delegation!r}")
    delegation.check_input(input)
    point = None if only in (None, UNDISTURBED) else Point.parse(str(only))
    try:
        patience = seconds(timeout)
    except ValueError as error:
        raise UsageError(f"timeout: {error}") from None
    settings = load(config).model_copy(update={"sweep_every": 0})
    async with contextlib.AsyncExitStack() as stack:
        temporal = temporal or await stack.enter_async_context(local_temporal(ui_port=None))
        queue, hooks = f"explore-{uuid.uuid4().hex[:8]}", Hooks()
        sources: list[Source] = [*plugins, delegation]
        client = await connect_for(sources, queue, settings, temporal.connect)
        worker = Worker(
            client.temporal,
            task_queue=queue,
            activities=[hooks.gate],
            interceptors=[hooks],
            plugins=[*discover(sources).worker_plugins, HookedPlugin(hooks, delegation, settings)],
            plugin_shutdown_timeout=None,
        )
        await stack.enter_async_context(worker)
        search = _Search(client, hooks, delegation, input, check, reset, answers or {}, patience)
        if only is None:
            await (search.resuming() if resume else search.everywhere())
        elif (trial := await search.at(point)).pending:
            known = ", ".join(" ".join(site) for site in trial.sites)
            raise UsageError(f"the run never came to {str(trial.pending[0])!r}; it had: {known}")
    return search.found


@dataclass
class _Search:
    client: Client
    hooks: Hooks
    delegation: Delegation[Any, Any]
    input: Any
    check: Callable[[Outcome], object]
    reset: Callable[[], object]
    answers: Mapping[str, Any]
    patience: float
    found: Exploration = field(default_factory=Exploration)

    async def everywhere(self) -> None:
        trials = [await self.at(None)]
        for site in _in_order(trials[0].sites):
            if site[0] != "undo":
                trials += [await self.at(point) for point in points_at(site)]
        # An undo is tried where a failure set it off if one did, so that a cancel in it is a first.
        causes: dict[Site, dict[bool, Point | None]] = {}
        for trial in sorted(trials, key=_as_a_cause):
            for site in trial.sites:
                if site[0] == "undo" and not trial.pending:
                    causes.setdefault(site, {}).setdefault(site in trial.informed, trial.point)
        for site, by_result in causes.items():
            first, *others = by_result.values()
            # An undo may be safe to repeat with a result and not without, or the other way round.
            repeats = [Point("fail", "during", *site, cause) for cause in others]
            for point in points_at(site, first) + repeats:
                await self.at(point)

    async def resuming(self) -> None:
        for site in _in_order((await self.at(None)).sites):
            for point in points_at(site, faults=(RESUME,)) if site[0] != "undo" else ():
                await self.at(point)

    async def at(self, point: Point | None) -> ExploredRun:
        name = str(point or UNDISTURBED)
        await _call(self.reset)
        id = f"{self.client.task_queue}-{len(self.found.outcomes) + 1}"
        trial = self.hooks.trial = ExploredRun(self.client, id, point, self.patience)
        run = await self.client.start(self.delegation, self.input, id=id)
        try:
            async with asyncio.timeout(self.patience):
                await trial.follow(self.answers)
                outcome = await run.outcome()
                if point and (point.path, "undo-failed") in faults(outcome) and _broke_undo(point):
                    outcome = await trial.mend_undo(point)
                if _resumes(point) and outcome.clean and outcome.state != "completed":
                    outcome = await trial.resume(self.answers)
        except TimeoutError:
            problem = f"It had not settled after {self.patience:g}s."
            raise BrokenPoint(name, problem, trial.trace, await trial.run.show()) from None
        self.found.outcomes[name] = outcome
        if trial.pending:
            self.found.missed.append(name)
        await self._decide(name, trial, outcome)
        return trial

    async def _decide(self, name: str, trial: ExploredRun, outcome: Outcome) -> None:
        def broken(problem: str) -> BrokenPoint:
            return BrokenPoint(name, problem, trial.trace, outcome)

        why = outcome.error or (outcome.reason and outcome.reason.code)
        if outcome.resumed_from and outcome.state != "completed":
            raise broken(f"It must complete when it is resumed, but it {outcome.state}: {why}")
        if outcome.resumed_from and (again := await trial.repeated()):
            raise broken(
                f"{again[0]} is irreversible, and the resumed run did it again, for it had another "
                "argument. Draw a random or changing value in a step of its own, which is reused."
            )
        if trial.point is None and outcome.state != "completed":
            raise broken(f"It must complete when it is left alone, but it {outcome.state}: {why}")
        if not outcome.clean:
            left = faults(outcome)
            if not left or not all([await trial.is_unavoidable(*each) for each in left]):
                said = ", ".join(f"{path} is {word}" for path, word in left)
                raise broken(f"The Outcome is not clean: {said}.")
            self.found.unclean.append(name)
            return
        try:
            held = await _call(self.check, outcome)
        except Exception as error:
            raise broken(f"The check raised {describe(error)}") from error
        if held is not None and not held:
            raise broken(f"The check returned {held!r}.")


async def _call(function: Callable[..., object], *arguments: object) -> object:
    result = function(*arguments)
    return await result if inspect.isawaitable(result) else result


def _in_order(sites: list[Site]) -> list[Site]:
    """A child comes after what is in it, where a fault is easier to read."""
    return sorted(sites, key=lambda site: site[0] == "child")


def _as_a_cause(trial: ExploredRun) -> tuple[bool, bool, bool]:
    point = trial.point
    if point is None:
        return False, False, False
    return True, point.fault != "fail", point.moment != "after"


def _resumes(point: Point | None) -> bool:
    return point is not None and point.fault == RESUME


def _broke_undo(point: Point) -> bool:
    return (point.fault, point.kind) == ("fail", "undo")
