"""Questions for people: `ask`, `approve`, and the answers to them and to agents' questions."""

from typing import Any

from temporalio import workflow
from temporalio.common import RawValue

from countermand.model.entry import Askable, TaskEntry, only
from countermand.model.errors import StepFailed, UsageError, clip
from countermand.model.messages import Answer
from countermand.model.questions import APPROVAL, choose
from countermand.model.values import as_parts
from countermand.saga import payloads
from countermand.saga.run import RunState
from countermand.saga.work.base import Work


class QuestionWork(Work[Answer]):
    _failure = StepFailed
    _entry: Askable

    def __init__(
        self,
        run: RunState,
        text: str,
        name: str | None,
        choices: list[str],
        timeout: float | None,
    ) -> None:
        if not isinstance(text, str) or not all(isinstance(choice, str) for choice in choices):
            raise UsageError("a question and its choices must be text")
        super().__init__(
            run,
            name,
            "approval" if choices == APPROVAL else "question",
            kind="question",
            question=clip(text, 20_000),
            choices=[clip(choice) for choice in choices],
            timeout=timeout,
        )

    def _reuse(self, result: RawValue) -> None:
        self._ledger.move(self._entry, "completed", result=payloads.as_json(result))

    def _launch(self) -> int:
        entry, ledger = self._entry, self._ledger
        ledger.move(entry, "waiting")
        self._run.scheduler.stoppers[entry.key] = lambda: ledger.move(entry, "canceled")
        if entry.timeout is not None:
            why = f"nobody answered within {entry.timeout:g}s"
            self._run.scheduler.at(
                workflow.time() + entry.timeout, lambda: ledger.move(entry, "failed", error=why)
            )
        return 0

    def _value(self) -> Answer:
        return Answer.model_validate(self._entry.result)


def deliver(run: RunState, entry: Askable, answer: Answer) -> None:
    """Give an open question its answer, unless that has answered an earlier one."""
    if (update := workflow.current_update_info()) is not None:
        # What a reset has cut off is unwanted, and its answers may be given again.
        wanted = (e for e in only(Askable, run.ledger.entries.values()) if e.reason is None)
        if any(update.id in each.answer_keys for each in wanted):
            return
        run.ledger.change(entry, answer_keys=[*entry.answer_keys, update.id])
    value: Any = choose(entry, answer.value)
    if isinstance(entry, TaskEntry):
        run.agents.answer(entry, as_parts(value))
    else:
        run.ledger.move(entry, "completed", result=Answer(value=value, by=answer.by).plain())
