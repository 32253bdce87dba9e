"""One run under the explorer. Work on the worker stops here at each of its moments."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from countermand.addons.resume import rules
from countermand.client.client import Client
from countermand.client.history.tree import read_tree
from countermand.model.entry import ActionEntry, Entry, only
from countermand.model.entry_status import effect
from countermand.model.errors import TooLate, UsageError
from countermand.model.ledger import Ledger
from countermand.model.outcome import Outcome
from countermand.model.questions import APPROVAL
from countermand.model.views.events import Event
from countermand.testing.explorer.points import RESUME, Point, Site

_GLANCE = 0.02
BY = "explorer"


class ExploredRun:
    def __init__(self, client: Client, id: str, point: Point | None, patience: float) -> None:
        self.run = client.run(id)
        self.point = point
        self.sites: list[Site] = []
        """Everything that the run has come to, in order."""
        self.informed: set[Site] = set()
        """The undos that were of completed work, and so got its result."""
        self.trace: list[str] = []
        self.pending = [each for each in (point and point.cause, point) if each]
        """The points that have yet to be reached."""
        self._client, self._patience = client, patience
        self._paths: dict[str, str] = {}

    async def site(self, kind: str, key: str) -> Site | None:
        """None if the key is not one of this run's."""
        if key not in self._paths or kind == "undo":
            ledger = await self._ledger()
            self._paths |= {key: ledger.path(entry) for key, entry in ledger.entries.items()}
            if kind == "undo" and key in self._paths and ledger.entries[key].phase == "completed":
                self.informed.add((kind, self._paths[key]))
        if key not in self._paths:
            return None
        self._visit(site := (kind, self._paths[key]))
        return site

    async def effect_site(self, key: str) -> Site:
        """A call may act once its signal is in history, which is before its run has named it."""
        deadline = time.monotonic() + self._patience
        while (site := await self.site("effect", key)) is None:
            if time.monotonic() > deadline:  # The search's own time-out needs that loop too.
                raise UsageError(
                    "the run has not seen this call; if an async step blocks the event loop while "
                    "it waits for its agent, make it a plain `def`, or await the agent"
                )
            await asyncio.sleep(_GLANCE)
        return site

    def _visit(self, site: Site) -> None:
        if site not in self.sites:
            self.sites.append(site)

    async def inject(self, moment: str, site: Site) -> str | None:
        """Give the fault that the work at `site` must now act out, if this is its point.

        A cancel has been sent by then, and has come down the tree. One that is too late, or that
        leaves this work to finish, gives None.
        """
        if moment == "during" and site[0] in ("step", "send"):
            await self._inject_around(site[1])
        if not self.pending:
            return None
        point = self.pending[0]
        if (point.moment, point.kind, point.path) != (moment, *site):
            return None
        del self.pending[0]
        self.trace.append(f">>> {point.fault} {moment} {point.kind} {point.path}")
        if point.fault != "fail":
            await self.run.cancel(by=BY, keep=point.fault == RESUME)
            return "cancel" if point.kind != "undo" and await self._is_stopped(point.path) else None
        if point.kind == "child":
            await self.run.cancel(by=BY, child=point.path)
            await self._is_stopped(point.path)
        return "fail"

    async def _inject_around(self, path: str) -> None:
        for kind, above in list(self.sites):
            if kind == "child" and path.startswith(f"{above}/"):
                await self.inject("during", (kind, above))

    async def _is_stopped(self, path: str) -> bool:
        while True:
            ledger = await self._ledger()
            entry = ledger.find(path)
            assert entry is not None
            if any(map(_is_spared, (entry, *ledger.ancestors(entry)))):
                return False
            if entry.reason is not None or not entry.live:
                return entry.reason is not None
            await asyncio.sleep(_GLANCE)

    async def mend_undo(self, point: Point) -> Outcome:
        """An undo that has used its attempts is its follow-up's. One that refused is a person's."""
        if point.moment == "after":
            self.trace.append(f">>> an operator retries the undo of {point.path}")
            return await self.run.retry(point.path, by=BY)
        self.trace.append(f">>> the follow-up retries the undo of {point.path}")
        while True:
            entries = only(ActionEntry, (await self._ledger()).entries.values())
            if not any(e.undo_retry or effect(e) in ("undo-due", "undoing") for e in entries):
                return await self.run.show()
            await asyncio.sleep(5 * _GLANCE)

    async def resume(self, answers: Mapping[str, Any]) -> Outcome:
        """From here on, this follows the new run."""
        self.trace.append(">>> the run is resumed")
        # The new run may come to its first work before `resume` has returned.
        stopped, self.run = self.run, self._client.run(f"{self.run.id}-resumed")
        await stopped.resume(id=self.run.id, by=BY)
        await self.follow(answers)
        return await self.run.outcome()

    async def repeated(self) -> list[str]:
        """The irreversible work that a resumed run did though it had been done."""
        ledger = await self._ledger()
        actions = only(ActionEntry, ledger.entries.values())
        done = [entry for entry in actions if effect(entry) == "irreversible"]
        before = {rules.path(ledger, entry) for entry in done if entry.is_inherited}
        return [path for e in done if e.origin is None and (path := ledger.path(e)) in before]

    async def is_unavoidable(self, path: str, word: str) -> bool:
        """Whether this is what any delegation is left with, when it is cut off at this point."""
        struck = [each.path for each in (self.point, self.point and self.point.cause) if each]
        if word != "unknown":
            # An undo is held only for another fault, or for what took effect after a commit.
            return word == "undo-held" and bool(struck)
        ledger = await self._ledger()
        if (entry := ledger.find(path)) is None or not struck:
            return False
        # To cut a call off is to cut off the step that makes it.
        within = ledger.subtree(entry)
        is_undeclared = isinstance(entry, ActionEntry) and entry.wound_down
        return is_undeclared or any(ledger.path(each) in struck for each in within)

    async def _ledger(self) -> Ledger:
        return (await read_tree(self._client.temporal, self.run.id)).ledger

    async def follow(self, answers: Mapping[str, Any]) -> None:
        """Write the trace and answer the questions, until the run has settled."""
        async for event in self.run.events():
            if line := _line(event):
                self.trace.append(line)
            if event.type == "question":
                self._visit(site := ("question", event.source))
                if await self.inject("during", site) is None:
                    with suppress(TooLate):
                        await self.run.answer(_answer(event, answers), to=event.source, by=BY)


def _is_spared(entry: Entry) -> bool:
    """A cancel that has come this far goes no further."""
    let_be = entry.reason is not None and entry.on_cancel != "cancel"
    return let_be or entry.is_committed


def _answer(question: Event, answers: Mapping[str, Any]) -> Any:
    if question.source in answers:
        return answers[question.source]
    if question.choices == APPROVAL:
        return "yes"
    raise UsageError(
        f"the run asks {question.text!r}; give explore() answers={{{question.source!r}: ...}}"
    )


def _line(event: Event) -> str | None:
    if event.type == "state":
        return f"the run is {event.state}"
    if event.type != "status":
        return None
    words = [event.state, event.stop, event.effect if event.effect != "running" else None]
    said = ", ".join(word for word in words if word)
    return f"{event.source}: {said}" + (f" ({event.text})" if event.text else "")
