"""Questions for people: `ask`, `approve`, and the answers to them and to agents' questions."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json
from temporalio import workflow
from temporalio.common import RawValue

from countermand.model.entry import Askable, TaskEntry, only
from countermand.model.errors import StepFailed, UsageError, clip, describe
from countermand.model.messages import DECLINED
from countermand.model.questions import APPROVAL, RecordedAnswer
from countermand.model.values import Reason, as_parts, portable
from countermand.saga import payloads
from countermand.saga.run import RunState
from countermand.saga.work.base import Work


class QuestionWork(Work[RecordedAnswer]):
    _failure = StepFailed
    _entry: Askable

    def __init__(
        self,
        run: RunState,
        text: str,
        *,
        choices: list[str],
        name: str | None = None,
        check: Callable[[RecordedAnswer], object] | None = None,
        **fields: Any,
    ) -> None:
        if not isinstance(text, str) or not all(isinstance(choice, str) for choice in choices):
            raise UsageError("a question and its choices must be text")
        self._check = check
        super().__init__(
            run,
            name,
            "approval" if choices == APPROVAL else "question",
            kind="question",
            question=clip(text, 20_000),
            choices=[clip(choice) for choice in choices],
            **fields,
        )

    def _reuse(self, result: RawValue) -> None:
        self._ledger.move(self._entry, "completed", result=payloads.as_json(result))

    def _launch(self) -> int:
        entry, ledger = self._entry, self._ledger
        ledger.move(entry, "waiting")
        if self._check is not None:
            self._run.answer_checks[entry.key] = self._check
        self._run.scheduler.stoppers[entry.key] = lambda: ledger.move(entry, "canceled")
        if entry.timeout is not None:
            why = f"nobody answered within {entry.timeout:g}s"
            self._run.scheduler.at(
                workflow.time() + entry.timeout, lambda: ledger.move(entry, "failed", error=why)
            )
        return 0

    def _value(self) -> RecordedAnswer:
        self._run.answer_checks.pop(self._entry.key, None)
        return RecordedAnswer.model_validate(self._entry.result)


class AnswerType:
    """The `type` of an `ask`."""

    def __init__(self, hint: Any) -> None:
        try:
            self._adapter = TypeAdapter[Any](hint)
            self.schema: dict[str, Any] = portable(self._adapter.json_schema())
        except Exception:
            raise UsageError(
                f"ask() takes a type that JSON can stand for, not {clip(repr(hint), 80)}"
            ) from None

    def value_of(self, answer: RecordedAnswer) -> Any:
        """A command line or a form gives text, which may be the JSON of the value."""
        forms, fault = [to_json(answer.value)], ""
        if isinstance(answer.value, str):
            with contextlib.suppress(ValueError):
                forms.append(to_json(from_json(answer.value)))
        for form in forms:
            try:
                return self._adapter.validate_json(form)
            except Exception as error:
                fault = describe(error)
        raise UsageError(f"the answer does not fit: {fault}")


def declined(run: RunState, question: str, answer: RecordedAnswer) -> asyncio.CancelledError:
    """Wind the run down for a no. Gives what to raise in its code."""
    run.decline(reason_for(question, answer))
    return run.scopes.cancel_for(run.scope())


def reason_for(question: str, no: RecordedAnswer) -> Reason:
    said = f" ({clip(no.note, 500)})" if no.note else ""
    return Reason(code=DECLINED, by=no.by, note=clip(question, 500) + said)


def deliver(run: RunState, entry: Askable, answer: RecordedAnswer) -> None:
    """Give an open question its answer, unless that has answered an earlier one."""
    if (update := workflow.current_update_info()) is not None:
        # What a reset has cut off is unwanted, and its answers may be given again.
        wanted = (e for e in only(Askable, run.ledger.entries.values()) if e.reason is None)
        if any(update.id in each.answer_keys for each in wanted):
            return
        run.ledger.change(entry, answer_keys=[*entry.answer_keys, update.id])
    if isinstance(entry, TaskEntry):
        run.agents.answer(entry, as_parts(answer.value))
    else:
        run.ledger.move(entry, "completed", result=answer.plain())
