"""A run's messages as a provider accepts them, and as its ledger says that things now stand.

Every call gets one result, right after it. That is the framework's own while it is still true, and
otherwise it says what became of the call. A last note tells of a stop, and of what no result does.
"""

import re
from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import groupby
from math import inf
from typing import Any

from countermand.model import entry_status
from countermand.model.conversation.formats import FORMATS, Call, Format, as_text
from countermand.model.conversation.record import (
    Called,
    FormatName,
    Json,
    Loop,
    Returned,
    Said,
    loops_in,
)
from countermand.model.effect_calls import digest
from countermand.model.entry import ActionEntry, Askable, Entry, StepEntry, only
from countermand.model.ledger import Ledger
from countermand.model.messages import DECLINED, SUPERSEDED
from countermand.model.values import Artifact, Part

ARTIFACT = "conversation"
_MOST_NAMED = 20
_STANDS = "completed, and stands"
_UNDONE = "was undone"
_UNFINISHED = "did not finish, and whether it took effect is unknown"
_CUT_SHORT = "It was cut short. "
_FATES = {
    "undone": _UNDONE,
    "running": "has not ended yet, so its effect is unknown",
    "resolved": "was settled by a person, by hand",
    **dict.fromkeys(("undo-due", "undoing"), "is being reversed, so its effect is unknown"),
    **dict.fromkeys(("undo-failed", "undo-held"), "could not be reversed; its effect is unknown"),
    "unknown": "may have taken effect, which is unknown",
}


def artifact_of(ledger: Ledger, scope: Entry) -> Artifact | None:
    """For a scope whose last loop was cut short, or whose run did not complete."""
    root = ledger.root
    if root.settled_at is None or scope.origin is not None:
        return None
    loops = loops_in(ledger, scope)
    if not loops or loops[-1].begun.rank is not None:
        return None  # In a conversation, it takes the earlier runs too.
    if root.verdict == "completed" and loops[-1].is_whole is not False:
        return None
    parts = [Part(data=messages_of(ledger, scope, loops[-1:], others=loops[:-1]))]
    return Artifact(source=ledger.path(scope), name=ARTIFACT, complete=False, parts=parts)


def messages_of(
    ledger: Ledger,
    scope: Entry,
    loops: list[Loop],
    *,
    others: list[Loop] | None = None,
    input: Any = None,
    result: Any = None,
) -> list[Json]:
    """Those of these loops, in the first one's format. They may repeat calls of the `others`.

    Where they have said nothing, `input` and `result` stand for what was said.
    """
    format = FORMATS[format_of(loops)]
    loops = [each for each in loops if each.begun.format == loops[0].begun.format]
    account = _Account(ledger, scope, format, [*(others or ()), *loops])
    said = _said_in(loops, others or [], format)
    messages = account.with_results(said)
    if not messages:
        both = (format.say("user", _said(input)), format.say("model", _said(result)))
        messages = [each for each in both if not format.is_empty(each)]
    partial = account.partial_reply(loops[-1] if loops else None, said)
    if closing := "\n\n".join(filter(None, (partial, account.note(bool(partial))))):
        messages.append(format.say("model", closing))
    return format.join(messages, ledger.root.key, ledger.root.settled_at or 0)


def own_loops(loops: list[Loop], result: Any) -> list[Loop]:
    """Those that are the conversation's: the highest in rank, and any whose reply is the result."""
    highest = max((each.begun.rank or 0 for each in loops), default=0)
    answer = [e for e in loops if _said(result) in FORMATS[e.begun.format].texts(e.said[-1:])]
    if any(each.begun.rank == highest for each in answer):
        answer = []
    return [each for each in loops if each.begun.rank == highest or each in answer[-1:]]


def format_of(loops: list[Loop]) -> FormatName:
    return loops[0].begun.format if loops else "plain"


def standing(ledger: Ledger, work: list[Entry]) -> list[str]:
    """The paths of the effects that this work has left."""
    return [ledger.path(each) for each in _effects(ledger, work) if _fate(each) == _STANDS]


def _said(value: Any) -> str:
    return "" if value is None else as_text(value)


@dataclass
class _Message:
    json: Json
    loop: str
    after: int
    tags: dict[str, list[str]] = field(default_factory=dict)
    """By the model's id, which some models repeat. A call that was deferred has been made twice."""
    repeats: dict[str, list[str]] = field(default_factory=dict)
    """Those of the same call in an earlier message. A framework may give its result again."""


def _said_in(loops: list[Loop], others: list[Loop], format: Format) -> list[_Message]:
    found: list[_Message] = []
    asked: dict[str, _Message] = {}
    before = [item for loop in others for item in loop.items if isinstance(item, Called)]
    for tag, item in [(loop.tag, each) for loop in loops for each in loop.items]:
        if isinstance(item, Called) and item.models_id in asked:
            asked[item.models_id].tags.setdefault(item.models_id, []).append(item.call.id)
        elif isinstance(item, Said) and item.replaces:
            newer = {each["id"]: each for each in item.messages}
            for each in found:
                is_unnamed = each is found[-1] and not each.json.get("id")
                unnamed = item.messages[-1] if is_unnamed else each.json
                each.json = newer.get(each.json.get("id") or "", unnamed)
                asked |= {c.id: each for c in format.calls(each.json) if c.id not in asked}
        elif isinstance(item, Said):
            new = [_Message(each, tag, item.after) for each in format.split(item.messages)]
            for each in new:
                for call in format.calls(each.json):
                    earlier = asked.get(call.id)
                    if earlier is not None and call in format.calls(earlier.json):
                        each.repeats[call.id] = earlier.tags.get(call.id) or earlier.repeats.get(
                            call.id, []
                        )
                    asked[call.id] = each
            found += new
            for called in (each for each in before if each.models_id in asked):
                asked[called.models_id].tags[called.models_id] = [called.call.id]
            before = []
    return [e for e in found if format.role(e.json) == "result" or not format.is_empty(e.json)]


def _edited(question: Askable) -> Any:
    """The arguments of its call, if a person has changed them."""
    changes = question.tool and question.result and question.result.get("changes")
    return question.arguments | changes if changes else None


def _edits(work: list[Entry]) -> list[str]:
    """The model's own call still shows the arguments that it gave."""
    return [
        f"A person changed the arguments of {each.tool} to {as_text(arguments)}."
        for each in only(Askable, work)
        if (arguments := _edited(each))
    ]


def _effects(ledger: Ledger, work: list[Entry]) -> list[ActionEntry]:
    below = {each.key: each for top in work for each in ledger.subtree(top)}
    actions = only(ActionEntry, below.values())
    latest = {each.parent: each.attempt for each in sorted(actions, key=lambda e: e.attempt or 0)}
    return [
        each
        for each in actions
        if each.declared != "read_only"
        and (effect := entry_status.effect(each)) != "none"
        # No model has heard of what an earlier attempt at a step did.
        and not (effect == "undone" and each.attempt and each.attempt != latest[each.parent])
    ]


def _is_named(entry: Entry, tool: str) -> bool:
    return re.fullmatch(rf"{re.escape(tool)}(-\d+)?", entry.name) is not None


def _is_made_by(entry: ActionEntry, call: Call) -> bool:
    """The entry's arguments have their defaults too."""
    if not (_is_named(entry, call.name) and isinstance(arguments := call.arguments, dict)):
        return False
    if isinstance(entry.input, dict):
        return all(entry.input.get(name) == value for name, value in arguments.items())
    return entry.digest == digest(call.name, arguments)


def _fate(entry: ActionEntry) -> str:
    return _FATES.get(entry_status.effect(entry)) or (
        _STANDS if entry.phase == "completed" else _UNFINISHED
    )


class _Account:
    """What the ledger says of the calls in some loops."""

    def __init__(self, ledger: Ledger, scope: Entry, format: Format, loops: list[Loop]) -> None:
        self._ledger, self._scope, self._format = ledger, scope, format
        self._work: defaultdict[str | None, list[Entry]] = defaultdict(list)
        for entry in ledger.subtree(scope)[1:]:
            self._work[entry.part_of].append(entry)
        items = (item for loop in loops for item in loop.items)
        self._returned = {each.call.id: each for each in items if isinstance(each, Returned)}
        items = (item for loop in loops for item in loop.items)
        self._called = {each.call.id: each.call for each in items if isinstance(each, Called)}
        self._told: set[str] = set()
        """The keys of the effects that a result accounts for."""
        self._contradicted: dict[str, ActionEntry] = {}
        """Those that have changed since the model spoke of them."""

    def with_results(self, said: list[_Message]) -> list[Json]:
        format, messages = self._format, []
        results: defaultdict[str, list[Json]] = defaultdict(list)
        for each in said:
            if format.role(each.json) == "result":
                results[format.answers(each.json)].append(each.json)
        speakers = groupby(said, lambda each: (format.role(each.json), each.after))
        spoken = [[*same] for (role, _), same in speakers if role != "result"]
        if format.has_whole_replies:
            spoken = [[each] for same in spoken for each in same]
        replies = deque(same[0] for same in spoken if format.role(same[0].json) == "model")
        for same in spoken:
            messages += [each.json for each in same]
            if replies and replies[0] is same[0]:
                replies.popleft()
            calls = [(each, call) for each in same for call in format.calls(each.json)]
            unseen = [call for each, call in calls if call.id not in each.tags]
            shares, shared = self._share_out(unseen, same[0], replies[0] if replies else None)
            for each, call in calls:
                given = results[call.id].pop(0) if results[call.id] else None
                if tags := each.tags.get(call.id) or (given and each.repeats.get(call.id)):
                    work = [entry for tag in tags for entry in self._work[tag]]
                    work += self._edit_before(tags[-1], each.loop)
                else:
                    work = shares[call.id]
                returned = self._returned.get(tags[-1]) if tags else None
                is_shared = not tags and call.id in shared
                result = self._result(call, work, given, returned, bool(replies), is_shared)
                messages.append(result)
        return messages

    def _edit_before(self, tag: str, loop: str | None) -> list[Askable]:
        """A framework may ask for an approval of its own before the call begins."""
        if (call := self._called.get(tag)) is None:
            return []
        questions = only(Askable, self._work[loop])
        return [e for e in questions if (e.tool, _edited(e)) == (call.name, call.arguments)][:1]

    def _share_out(
        self, calls: list[Call], asked: _Message, reply: _Message | None
    ) -> tuple[dict[str, list[Entry]], set[str]]:
        """The work of calls that the user's own code has carried out, as a graph's node may.

        An effect with a call's name and arguments is that call's. Any other may be that of any call
        which has none; this also gives the ids of those, if there are several.
        """
        until = reply.after if reply else inf
        work = self._work[asked.loop] if calls else []
        rest = _effects(self._ledger, [e for e in work if asked.after < e.order[0] <= until])
        shares: dict[str, list[Entry]] = {}
        for number, call in enumerate(calls, 1):
            own = [each for each in rest if _is_made_by(each, call)]
            has_twin = any(_is_made_by(each, later) for each in own for later in calls[number:])
            shares[call.id] = [*own[: 1 if has_twin else None]]
            rest = [each for each in rest if not any(each is e for e in shares[call.id])]
        others = [id for id, own in shares.items() if not own]
        shares |= {id: [*rest] for id in others}
        return shares, set(others if rest and len(others) > 1 else ())

    def _result(
        self,
        call: Call,
        work: list[Entry],
        given: Json | None,
        returned: Returned | None,
        is_spoken_of: bool,
        is_shared: bool,
    ) -> Json:
        ledger, effects = self._ledger, _effects(self._ledger, work)
        self._told |= {each.key for each in effects}
        if returned is not None:
            stood = [each for each in effects if ledger.path(each) in returned.standing]
        else:
            stood = [each for each in effects if each.phase == "completed"]
        changed = [each for each in stood if _fate(each) != _STANDS]
        self._contradicted |= {each.key: each for each in changed if is_spoken_of}
        is_settled = all(_fate(each) in (_STANDS, _UNDONE, _UNFINISHED) for each in effects)
        if is_settled and not changed and given is not None:
            return given
        if is_settled and not changed and returned is not None and not returned.call.failed:
            return self._format.result(call, as_text(returned.call.result))
        if is_shared:
            verdict = self._shared_verdict(effects)
        else:
            verdict = self._verdict(call, work, effects, given is not None or returned is not None)
        return self._format.result(call, " ".join([*_edits(work), verdict]))

    def _shared_verdict(self, effects: list[ActionEntry]) -> str:
        if all(_fate(each) == _UNDONE for each in effects):
            return f"Whatever this call did {_UNDONE}."
        return f"What this call did is unknown. Of it and those beside it: {self._listed(effects)}"

    def _verdict(
        self, call: Call, work: list[Entry], effects: list[ActionEntry], has_ended: bool
    ) -> str:
        if not effects:
            tried = (each for each in work if each.kind != "question")
            if all(each.phase in ("queued", "unsent") for each in tried):
                return "This call never ran."
            return "This call gave no result, and changed nothing."
        fates, verdict = {_fate(each) for each in effects}, f"This call {_fate(effects[0])}."
        if len(fates) == 1 and _STANDS not in fates:
            return verdict
        # A call may be code that starts several steps, or an agent inside one.
        done = [e for e in work if _is_named(e, call.name) and e.phase == "completed"]
        if fates - {_STANDS} or not done:
            ended = "" if has_ended or done else _CUT_SHORT
            return f"{ended}Of what this call did: {self._listed(effects)}"
        return self._with_result(verdict, done[-1])

    def _with_result(self, verdict: str, last: Entry) -> str:
        parts = [part for chunk in self._ledger.transcript(last).chunks() for part in chunk.parts]
        result = _said(last.result) or "".join(part.text or _said(part.data) for part in parts)
        return f"{verdict} Its result: {result}" if result else verdict

    def _listed(self, effects: list[ActionEntry]) -> str:
        said = [f"{self._ledger.path(each)} {_fate(each)}." for each in effects]
        more = len(said) - _MOST_NAMED
        return " ".join(said[:_MOST_NAMED] + [f"There are {more} more."] * (more > 0))

    def partial_reply(self, loop: Loop | None, said: list[_Message]) -> str:
        """The text of the last step, if no message has it."""
        if loop.is_whole if loop else self._scope.phase == "completed":
            return ""
        tag = loop.tag if loop else None
        heard = max((e.after for e in said if self._format.role(e.json) == "model"), default=0)
        steps = [each for each in only(StepEntry, self._work[tag]) if each.order[0] > heard]
        begun = (e for e in reversed(steps) if e.phase != "unsent" and e.attempt is None)
        last = next(begun, None)
        written = self._ledger.transcript(last).artifacts("", False) if last else []
        return "".join(each.text for each in written if each.name == "reply").strip()

    def note(self, is_cut: bool) -> str:
        root = self._ledger.root
        untold = [e for e in _effects(self._ledger, [self._scope]) if e.key not in self._told]
        if root.verdict == "completed" and not root.decisions:
            untold = [each for each in untold if entry_status.is_unclean(each)]
        elif root.verdict == "completed":
            untold = [each for each in untold if _fate(each) != _STANDS]
        facts = self._listed([*self._contradicted.values(), *(untold if root.verdict else ())])
        # After a superseded run, the model is to answer both its message and the newer one.
        code = root.reason.code if root.verdict == "canceled" and root.reason else None
        said = [
            "This reply was cut short." * (is_cut and root.verdict is not None),
            "A person declined a call." * (code == DECLINED),
            "This turn was stopped." * (code not in (None, SUPERSEDED)),
            "This turn failed." * (root.verdict == "failed"),
            facts,
        ]
        return f"[{' '.join(filter(None, said))}]" if any(said) else ""
