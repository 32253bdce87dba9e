"""Bugs to put in the workers, to show that the checker finds them.

All but the first three, and those that need a sequel, are faults that Countermand once had.
"""

import asyncio
import subprocess
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

from temporalio.worker import Worker

from countermand.addons.resume import rules
from countermand.agents.a2a import errors
from countermand.agents.adapter import AdapterCalls
from countermand.agents.runtime.errors import AgentError
from countermand.agents.secrets.credentials import NoCredentials
from countermand.model import names
from countermand.model.calls import Report
from countermand.model.entry import Entry
from countermand.saga import patches
from countermand.saga.effect_calls import EffectCalls
from dev.chaos.plans import Script
from dev.chaos.program import steps


@dataclass(frozen=True)
class Bug:
    replaces: dict[str, Any]
    """What to put in the place of each of these."""
    shows_in: Callable[[Script], object]
    """Picks the scripts that can bring it out, so that a few runs are enough."""
    complaint: str
    is_false_clean: bool = True
    needs_a_sequel: bool = False

    def put_in(self) -> None:
        for target, value in self.replaces.items():
            patch(target, value).start()


def _nothing(*_: object, **__: object) -> None:
    return None


def _never(*_: object) -> bool:
    return False


async def _nothing_later(*_: object, **__: object) -> None:
    return None


async def _taken_for_stopped(*_: object) -> AsyncIterator[Report]:
    yield Report(state="canceled")


async def _run_unguarded(command: list[str]) -> None:
    await asyncio.to_thread(subprocess.run, command)


async def _put_all_but_voids(path: str, *rest: str, real: Any = steps._put) -> None:
    if not path.endswith("void"):
        await real(path, *rest)


def _refusal_is_unsent(
    calls: AdapterCalls, name: str, error: BaseException, real: Any = AdapterCalls._error
) -> Any:
    if isinstance(error, NoCredentials):
        return AgentError("not authorized", str(error), retry_in=0)
    return real(calls, name, error)


def _all_but_adoption(patch: str, real: names.IsOn = patches.is_on) -> bool:
    return patch != names.ADOPT_PATCH and real(patch)


def _review_as_current(*arguments: Any, real: Any = EffectCalls._review) -> None:
    real(*arguments[:-1], False)


def _begins_with(**fields: object) -> Callable[[Script], bool]:
    """A run that is left alone, and so is sure to get through its first node."""
    return lambda s: s.ending == "none" and fields.items() <= vars(s.plan.members[0]).items()


def _races_children(script: Script) -> bool:
    first = script.plan.members[0]
    return _begins_with(kind="race")(script) and all(
        member.kind == "child" and member.adopt is False for member in first.members
    )


def _fails_after_a_child(script: Script) -> bool:
    child, last = script.plan.members[0], script.plan.members[-1]
    books = all(member.kind == "hold" for member in child.members)
    return _begins_with(kind="child", adopt=None)(script) and books and last.kind == "raise"


def _resumes(kind: str, keep: str, **wanted: object) -> Callable[[Script], bool]:
    """A run that is cancelled once it is past its first node, and is then resumed once."""

    def fits(script: Script) -> bool:
        first, sequel = script.plan.members[0], script.sequel
        asked = {"keep": keep, "undo": "nothing", "resumes": 1, **wanted}
        is_past = script.ending == "client" and script.after == 2 and not first.varies
        return is_past and first.kind == kind and asked.items() <= vars(sequel or script).items()

    return fits


def _has_completed(entry: Entry) -> bool:
    return entry.phase == "completed"


def _counts_unless_irreversible(entry: Entry, real: Any = rules._counts) -> bool:
    return real(entry) and not rules.irreversible([entry])


_RESUME = "countermand.addons.resume.rules"
_STANDS, _WORKS = "which the program did not mean to keep", "was still working"
_SAGA, _AGENTS, _STEPS = "countermand.saga", "countermand.agents", "countermand.worker.steps"
_NO_OVERRUNS = {f"{_STEPS}.overruns.Overrun._report": _nothing_later}

BUGS = {
    "no-undo": Bug(
        {"dev.chaos.program.steps._put": _put_all_but_voids},
        lambda s: s.ending == "client" and s.plan.members[0].kind == "hold",
        _STANDS,
    ),
    "no-cancel": Bug(
        {f"{_AGENTS}.a2a.agent.A2AAgent.stop": _taken_for_stopped},
        lambda s: s.ending == "client" and s.plan.members[0].manner == "endless",
        _WORKS,
    ),
    "calls-of-a-failed-attempt-stand": Bug(
        {
            f"{_SAGA}.effect_calls.EffectCalls._review": _review_as_current,
            f"{_STEPS}.effect_calls.EffectCalls.after_earlier_attempts": _nothing_later,
        },
        lambda s: _begins_with(kind="agent", manner="fails-once")(s) and not s.has(kind="raise"),
        _STANDS,
    ),
    "losing-child-is-kept": Bug(
        {f"{_SAGA}.run.RunState.is_contender": _never}, _races_children, "a loser of race"
    ),
    "raw-calls-are-unseen": Bug(
        {f"{_SAGA}.interceptor._open": _nothing},
        lambda s: (s.ending, s.after) == ("client", 1) and s.plan.members[0].kind == "activity",
        _WORKS,
    ),
    "reset-is-unseen": Bug(
        {"countermand.addons.resets.workflow.Resets._read_cut_off": _nothing},
        lambda s: s.reset == 0 and s.ending == "client" and s.plan.members[0].kind == "task",
        "clean, but",
    ),
    "time-out-is-taken-for-an-end": Bug(
        {
            f"{_SAGA}.attempts.Attempts._minds_unseen": _never,
            f"{_STEPS}.attempts._Attempt._report_unseen": _nothing_later,
            **_NO_OVERRUNS,
        },
        lambda s: s.plan.members[0].kind == "thread" and s.plan.members[0].seconds > 1,
        _WORKS,
    ),
    "no-effect-covers-all-attempts": Bug(
        {"countermand.model.names.NO_EFFECT_THIS_ATTEMPT": names.NO_EFFECT},
        _begins_with(kind="declined-hold"),
        _STANDS,
    ),
    "forgotten-await-is-let-by": Bug(
        {f"{_SAGA}.work.awaiting._DISCARDS": ()},
        lambda s: s.ending == "none" and s.has(kind="forgotten-approve"),
        "without approval",
    ),
    "resend-hides-a-task": Bug(
        {f"{_AGENTS}.runtime.endings.doubt_of_repeated_send": _nothing_later},
        _begins_with(agent="resends", manner="drops-reply-lists-late"),
        "is not declared",
    ),
    "lost-answer-hides-a-task": Bug(
        {f"{_AGENTS}.runtime.endings.doubt_of_lost_answer": _nothing},
        _begins_with(manner="asks-drops-reply"),
        _WORKS,
    ),
    "daemon-is-left": Bug(
        {"countermand.run_command": _run_unguarded}, _begins_with(kind="command"), _WORKS
    ),
    "any-4xx-is-a-refusal": Bug(
        {f"{_AGENTS}.a2a.errors._TURNED_AWAY": errors._TURNED_AWAY | {424}},
        _begins_with(manner="replies-424"),
        "clean, but",
    ),
    "refused-credentials-are-unsent": Bug(
        {f"{_AGENTS}.adapter.AdapterCalls._error": _refusal_is_unsent},
        lambda s: _begins_with(agent="jobs")(s) and s.options["principal"] == "unlucky",
        "clean, but",
    ),
    "undo-gets-the-replayed-argument": Bug(
        {
            "countermand.model.recorded.Recorded.restore": _nothing,
            # With no cache each workflow task is a replay, so no worker has to be killed.
            "countermand.worker.serve.Worker": partial(Worker, max_cached_workflows=0),
        },
        lambda s: _begins_with(kind="hold", varies=True)(s) and s.has(kind="raise"),
        _STANDS,
    ),
    "child-is-not-adopted": Bug(
        {f"{_SAGA}.patches.is_on": _all_but_adoption}, _fails_after_a_child, _STANDS
    ),
    "later-attempt-hides-a-thread": Bug(
        _NO_OVERRUNS,
        lambda s: _begins_with(kind="late-hold", seconds=17)(s) and s.has(kind="raise"),
        _STANDS,
    ),
    "undo-follows-a-newer-run": Bug(
        {"countermand.client.repairs.superseding.hold_undos": _nothing_later},
        lambda s: (s.ending, s.plan.members[0].kind) == ("supersede", "balky-hold"),
        "after a newer run had begun",
        is_false_clean=False,
    ),
    "reused-work-has-two-owners": Bug(
        {f"{_RESUME}.claim": _nothing},
        _resumes("hold", keep="all"),
        "reads reused, and does not stand",
        needs_a_sequel=True,
    ),
    "kept-work-has-no-owner": Bug(
        {f"{_RESUME}._counts": _never},
        _resumes("hold", keep="all"),
        "stands, and no run answers for it",
        needs_a_sequel=True,
    ),
    "reused-work-is-undone-under-a-new-key": Bug(
        {f"{_RESUME}._OF_A_RESULT": rules._OF_A_RESULT - {"origin"}},
        _resumes("hold", keep="all", undoes_last=True),
        "keys at the bank",
        needs_a_sequel=True,
    ),
    "undone-work-is-reused": Bug(
        {f"{_RESUME}.is_reusable": _has_completed},
        _resumes("hold", keep="nothing"),
        "was reused, though it did not stand",
        is_false_clean=False,
        needs_a_sequel=True,
    ),
    "letter-is-sent-again": Bug(
        {f"{_RESUME}._counts": _counts_unless_irreversible},
        _resumes("letter", keep="all"),
        "reached the bank under 2 keys",
        is_false_clean=False,
        needs_a_sequel=True,
    ),
}
