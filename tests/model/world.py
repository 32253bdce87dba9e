"""What is really so of the steps, agents and child delegations of a simulated run.

None of it reads the ledger. It says what happens, and gives the news that a run would get.
"""

from dataclasses import dataclass, field

from countermand.model import winddown
from countermand.model.calls import Report
from countermand.model.entry import RunEntry, StepEntry
from countermand.model.ledger import Ledger
from countermand.model.transcript import Chunk
from countermand.model.values import Part, Reason


@dataclass
class Fact:
    key: str
    working: bool = False
    happened: bool = False
    undos: int = 0
    """How many succeeded."""
    keeps: bool | list[str] = False
    """What a child delegation's cancel tells it to keep."""


@dataclass
class Task(Fact):
    """An agent that takes a repeated message for the same task, as `resend` requires."""

    turn: int = 0
    sending: bool = False
    may_send: bool = True
    told: bool = False
    end: str | None = None
    left: str | None = None
    text: str = ""
    streamed: int = 0
    said: list[Report] = field(default_factory=list)

    def move(self, tape):
        """Do one thing, and give the report of it, if there is one."""
        if self.said and tape.once_in(8):
            return tape.one(*self.said)
        if self.sending:
            return self._reply(tape)
        if not self.happened:
            return None
        if self.working:
            moves = [
                "write",
                "write",
                "completed",
                "failed",
                "fault",
                *["canceled"] * 4 * self.told,
            ]
            move = tape.one(*moves)
            if move == "fault":
                return self._report(fault="it cannot be read back")
            if move == "write":
                self.text += f"{len(self.text)},"
            else:
                self.stop(move, "it left a hold" if tape.once_in(6) else None)
        return self.read_back() if self.told and tape.once_in(2) else self._stream()

    def stop(self, end="canceled", left=None):
        if self.working:
            self.working, self.end, self.left = False, end, left

    def read_back(self):
        chunks = [Chunk(id="out", parts=[Part(text=self.text)])] if self.text else []
        obstacle = "still working" if self.working else None
        return self._report(
            task_id=self.key, state=self.end, chunks=chunks, obstacle=obstacle, read_back=True
        )

    def _reply(self, tape):
        self.sending = False
        reply = tape.one("id", "id", "id", "silence", "busy", "refused", "resend", "fault")
        if reply in ("busy", "refused"):
            self.may_send = True
            return self._report(state="unsent", retry_in=1 if reply == "busy" else None)
        if not self.happened and (reply == "id" or tape.once_in(2)):
            self.happened = self.working = True
        if reply == "resend":
            self.may_send = True
            return self._report(state="resend")
        if reply == "fault":
            return self._report(fault="send lost")
        return self._stream() if reply == "id" else None

    def _stream(self):
        at, self.streamed = self.streamed, len(self.text)
        chunks = [Chunk(id="out", at=at, parts=[Part(text=self.text[at:])])] * (at < self.streamed)
        state = self.end or "working"
        return self._report(
            task_id=self.key, state=state, chunks=chunks, unclean=self.left, streaming=True
        )

    def _report(self, **fields):
        self.said.append(Report(key=self.key, turn=self.turn, **fields))
        return self.said[-1]


@dataclass
class Child(Fact):
    """A child delegation that has taken one step with an undo."""

    told: bool = False

    def __post_init__(self):
        owner = f"run/{self.key}"
        self.step = Fact(f"{self.key}.step", happened=True)
        self.ledger = Ledger(
            RunEntry(key=self.key, kind="delegation", owner=owner, phase="running")
        )
        self._entry = StepEntry(
            key=self.step.key,
            name="step",
            parent=self.key,
            order=(1,),
            owner=owner,
            phase="completed",
            undo="undo",
        )
        self.ledger.add(self._entry)

    def settle(self, verdict, undo_works=True):
        self.working, root = False, self.ledger.root
        if verdict != "completed":
            winddown.abandon(self.ledger, root, Reason(code="its-own"), 0, self.keeps)
            self.ledger.change(self._entry, undo_state=None if self.keeps else "failed")
            if undo_works:
                self.mend()
        self.ledger.move(root, verdict, verdict=verdict, settled_at=1)

    def mend(self):
        if self._entry.undo_state == "failed":
            self.ledger.change(self._entry, undo_state="done")
            self.step.undos += 1
