"""Enters the `@effect` calls of a step in the ledger, and winds down those no longer wanted."""

from functools import partial

from temporalio import workflow
from temporalio.common import RawValue

from countermand.model import effect_calls, names
from countermand.model.effect_calls import EffectCall
from countermand.model.entry import Askable, Entry, StepEntry, class_of
from countermand.model.errors import clip
from countermand.model.messages import DEPENDENCY_FAILED
from countermand.model.questions import RecordedAnswer
from countermand.model.states import ENDED, Phase
from countermand.model.values import Reason
from countermand.saga import payloads
from countermand.saga.run import RunState, Turn
from countermand.saga.work.question import reason_for

_LOST = "the attempt around it ended with no word of it"


class EffectCalls:
    def __init__(self, run: RunState) -> None:
        self._run, self._ledger = run, run.ledger
        self._latest: dict[str, float] = {}
        """By step: its latest attempt."""
        self._open: dict[str, dict[str, Entry]] = {}
        """By step: its calls and questions whose end has yet to be acted on."""

    def take(self, call: EffectCall) -> None:
        effect_calls.take_end(self._ledger, call)
        if (step := self._ledger.get(StepEntry, call.step)) is None:
            return  # A reset repeats the signals of the history that it cut off.
        if call.attempt > self._latest.get(step.key, 0):
            self._latest[step.key] = call.attempt
            self._follow(step, self._ledger.children(step))
        if call.end is not None and call.key in self._ledger.entries:
            self._follow(step, [self._ledger.entries[call.key]])
        if found := effect_calls.fields_of(self._ledger, call):
            parent, fields = found
            phase = fields["phase"]
            fields["phase"] = "queued" if step.asks_first else phase
            entry = self._run.scopes.register(
                class_of(fields["kind"]), parent, None, fields.pop("name"), **fields
            )
            self._follow(step, [entry])
            self._run.admit(entry)
            self._run.scheduler.stoppers[entry.key] = partial(self._stop, step, entry)
            if step.asks_first:
                self._run.start(Turn(entry, list, partial(self._go, entry, phase)))
            if names.EFFECTS not in workflow.memo():
                workflow.upsert_memo({names.EFFECTS: True})

    def _go(self, entry: Entry, phase: Phase, reused: RawValue | None) -> None:
        """Its worker finds this in the ledger."""
        if reused is None:
            self._ledger.move(entry, phase)
        else:
            self._ledger.move(entry, "completed", result=payloads.as_json(reused))

    def _follow(self, step: StepEntry, entries: list[Entry]) -> None:
        if step.key not in self._open:
            self._run.scheduler.deciders.append(partial(self._decide, step))
        known = self._open.setdefault(step.key, {})
        known |= {each.key: each for top in entries for each in self._ledger.subtree(top)}
        self._run.scheduler.wake()

    def _stop(self, step: StepEntry, entry: Entry) -> None:
        if entry.kind == "question":
            self._ledger.move(entry, "canceled")
        elif isinstance(entry, StepEntry) and entry.interrupt and step.reason is not None:
            self._run.interrupt(step)

    def _decide(self, step: StepEntry) -> bool:
        entries = self._open.pop(step.key).values()
        for entry in entries:
            is_stale = (entry.attempt or 0) < self._latest[step.key]
            # Unless its worker has said that the attempt goes on, it would have told of the end.
            is_lost = (is_stale or not step.live) and not step.is_overrunning
            if entry.live and entry.kind == "step" and is_lost:
                self._ledger.move(entry, "failed", error=_LOST, unseen=True)
            if entry.reason is None:
                self._review(step, entry, is_stale)
        if left := {entry.key: entry for entry in entries if entry.phase not in ENDED}:
            self._open[step.key] = left
        for entry in entries:
            if entry.phase in ENDED:
                self._run.scheduler.stoppers.pop(entry.key, None)
        return not left

    def _review(self, step: StepEntry, entry: Entry, is_stale: bool) -> None:
        if is_stale or (entry.phase in ("queued", "waiting") and not step.live):
            self._give_up(entry, f"the attempt at {step.name} that called it did not complete")
        elif entry.decided and not entry.succeeded:
            self._give_up(entry, f"{entry.name} failed: {entry.error}")
        elif isinstance(entry, Askable) and entry.succeeded and not entry.continues:
            answer = RecordedAnswer.model_validate(entry.result)
            if answer.value != "yes":
                self._run.decline(reason_for(entry.question or "", answer))

    def _give_up(self, entry: Entry, why: str) -> None:
        self._run.scheduler.abandon(entry, Reason(code=DEPENDENCY_FAILED, note=clip(why, 500)))
