"""The order of a conversation's runs, and the messages of its earlier turns."""

from typing import Any, Literal

from pydantic import Field

from countermand.model import names
from countermand.model.conversation.formats import FORMATS
from countermand.model.conversation.record import Default, FormatName, Json
from countermand.model.errors import UsageError
from countermand.model.messages import SUPERSEDED, CancelRequest, Execution, Options, WhenBusy
from countermand.model.values import Record
from countermand.model.views.forecast import Left

WAITING = 100
"""Runs that may wait behind the one whose turn it is."""
PLACES = 1000
"""With those that were cancelled as they waited, and have yet to be passed."""
PATIENCE = 10.0
"""Seconds for which a place is kept for a run that has not been started."""


class Key(Record):
    delegation: str
    principal: str | None = None
    name: str

    @classmethod
    def of(cls, delegation: str, options: Options) -> "Key | None":
        name = options.conversation
        return cls(delegation=delegation, principal=options.principal, name=name) if name else None

    @property
    def id(self) -> str:
        return names.keyed_id(names.CONVERSATION, self.delegation, self.principal, self.name)


class Place(Record):
    """A client claims one before it starts the run, and the run claims the same as it begins."""

    run: str
    time: float
    when_busy: WhenBusy = "queue"
    rewinds_to: str | None = None
    execution: str | None = None
    """The run's first, once it is known to have been started."""
    is_cancelled: bool = False


class Change(Record):
    """A signal to a conversation. `changed` names a run whose ledger a follow-up may change."""

    claim: Place | None = None
    withdrawn: str | None = None
    changed: str | None = None


class Way(Record):
    """What a worker has found, once the first run that waits may begin."""

    execution: str | None = None
    """None if it was never started."""
    has_copy: bool = False
    """The run before it has read all the earlier turns."""


class Queue(Record):
    """The input of a conversation's workflow. With the signals since, it is all that it knows."""

    key: Key
    past: list[Execution] = Field(default_factory=list)
    """From the latest with a copy of the earlier turns, to the one whose turn it is."""
    waiting: list[Place] = Field(default_factory=list)
    changed: list[str] = Field(default_factory=list)
    changed_before: list[str] = Field(default_factory=list)
    """Of these, the run whose turn it is has been told."""

    def take(self, change: Change) -> None:
        if change.changed is not None and change.changed not in self.changed:
            self.changed.append(change.changed)
        self.waiting = [e for e in self.waiting if e.execution or e.run != change.withdrawn]
        if (claim := change.claim) is None or self._has_had(claim.run, claim.execution):
            return
        if (place := self.place_of(claim.run)) is None:
            self.waiting.append(claim)
        else:
            place.execution = place.execution or claim.execution

    def runs(self) -> list[str]:
        """The one that last had its turn, and those that wait."""
        return [*(each.run for each in self.past[-1:]), *(each.run for each in self.waiting)]

    def place_of(self, run: str) -> Place | None:
        return next((each for each in self.waiting if each.run == run), None)

    def ahead_of(self, run: str) -> list[Place]:
        ids = [each.run for each in self.waiting]
        return self.waiting[: ids.index(run) if run in ids else None]

    def cancels(self) -> dict[str, CancelRequest]:
        """By run, what the nearest later one that does not wait has to say to it."""
        found: dict[str, CancelRequest] = {}
        runs = [each.run for each in self.past[-1:]]
        for place in self.waiting:
            if place.execution is not None and place.when_busy in ("keep", "undo"):
                start = runs.index(place.rewinds_to) if place.rewinds_to in runs else 0
                if reached := [run for run in runs[start:] if run not in found]:
                    found |= dict.fromkeys(reached, self.cancel_by(place))
            runs.append(place.run)
        return {run: each for run, each in found.items() if not run.startswith(names.REWIND)}

    def cancel_by(self, newer: Place) -> CancelRequest:
        what = "is rewound" if newer.rewinds_to else f"goes on with {newer.run}"
        note, keep = f"the conversation {self.key.name} {what}", newer.when_busy == "keep"
        given = {"code": SUPERSEDED, "by": newer.run, "note": note, "keep": keep}
        return CancelRequest.read(given | {"door": "conversation"})

    def pass_on(self, run: str, way: Way) -> bool:
        """Give the turn to this run. False if it has no use for one."""
        place = self.place_of(run)
        if place is None or (way.execution is None and place.execution is not None):
            return False  # It was withdrawn, or has come just now.
        self.waiting.remove(place)
        if way.execution is None or self._has_had(run, way.execution):
            return False
        if way.has_copy:
            self.past, self.changed_before = self.past[-1:], []
        self.past.append(Execution(run=run, execution=way.execution))
        self.changed_before = [*dict.fromkeys(self.changed_before + self.changed)]
        self.changed = []
        return True

    def _has_had(self, run: str, execution: str | None) -> bool:
        return any((each.run, each.execution) == (run, execution) for each in self.past)


class Turn(Record):
    """What one run has added."""

    run: str
    execution: str
    format: FormatName = "plain"
    messages: list[Json] = Field(default_factory=list)
    time: float = 0
    default: Default | None = None
    may_change: bool = False
    """It is open or unclean, or its follow-up is at work."""
    values: tuple[Any, Any] | None = None
    """The input and result of such a run with no loop, for its follow-up may outlast them."""
    is_rewound: bool = False
    lost: str | None = None

    def parts(self) -> "list[Default | Turn]":
        return [self.default, self] if self.default else [self]


class Earlier(Record):
    turns: list[Turn] = Field(default_factory=list)

    @property
    def format(self) -> FormatName:
        """That of the latest turn that has one."""
        used = (e.default.format if e.default else e.format for e in reversed(self._kept()))
        return next((each for each in used if each != "plain"), "plain")

    def texts(self) -> set[str]:
        said = (each for turn in self._kept() for each in turn.parts())
        return {text for each in said for text in FORMATS[each.format].texts(each.messages)}

    def _kept(self) -> list[Turn]:
        kept = [each for each in self.turns if not each.is_rewound]
        return kept[max((n for n, each in enumerate(kept) if each.default), default=0) :]

    def messages(self, name: FormatName) -> list[Json]:
        """Raises UsageError, with the reason, if any of them cannot be given."""
        format, plain, found = FORMATS[name], FORMATS["plain"], list[Json]()
        for turn in self._kept():
            if turn.lost is not None:
                raise UsageError(turn.lost)
            for said in turn.parts():
                if said.format == name:
                    found += said.messages
                elif said.format == "plain":
                    spoken = [format.say(plain.role(e), plain.text(e)) for e in said.messages]
                    found += format.join(spoken, f"{turn.execution}-{len(found)}", turn.time)
                else:
                    raise UsageError(f"the messages of {turn.run} are for {said.format}")
        return found


class RewindOrder(Record):
    key: Key
    to: str
    by: str | None = None


class Rewound(Record):
    """What a rewind did, or would do. A name is a run's id, a slash and a path."""

    answer: Literal["accepted", "already-rewound"] = "accepted"
    runs: list[str] = Field(default_factory=list)
    """Those that are taken out of the history, latest first."""
    undo: list[str] = Field(default_factory=list)
    leave: list[Left] = Field(default_factory=list)
    clean: bool | None = None
    stopped_at: str | None = None
    """The run that was not clean once it had been undone. It stays, with all before it."""
