"""The ledger: the tree of all that one run has started, with its output and its journal.

Every change is noted, and the workflow writes the notes to its history in the same transaction as
the actions that they describe. Anyone who can read that history can rebuild the ledger, with none
of the user's code and no worker.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from pydantic import Field

from countermand.model.calls import Report
from countermand.model.entry import (
    ActionEntry,
    AnyEntry,
    E,
    Entry,
    RunEntry,
    StepEntry,
    TaskEntry,
    entry_of,
    is_a,
    only,
)
from countermand.model.states import MOVES, Phase
from countermand.model.transcript import Chunk, Transcript
from countermand.model.values import Record, Spend

FORMAT = 1

# The fields whose value after some news depends on what came before that news.
_ORDER_MATTERS = frozenset(
    {
        *("phase", "error", "task_id", "context_id", "told", "obstacle", "watched", "last_word"),
        *("holder", "in_doubt", "killed", "unclean", "question", "question_id", "choices"),
        *("owner", "reason", "stop_by", "unplaced", "lease", "moves_on", "refused", "keep"),
    }
)
_SPEND = frozenset({"spend", "attempts", "undo_spend", "spend_below"})


class Page(Record):
    """One write to the journal: the changed fields of entries, and output, in order."""

    format: int
    changes: list[dict[str, Any]] = Field(default_factory=list)
    output: list[tuple[int, Report]] = Field(default_factory=list)
    """Each with the number of changes that come before it."""
    apart: dict[str, list[str]] = Field(default_factory=dict)
    """By key, the fields that are too large for the page, and are in one of their own."""


class Snapshot(Record):
    """A whole ledger. The first entry is the root, and parents come before their children."""

    format: int
    entries: list[AnyEntry]
    output: dict[str, list[Chunk]] = Field(default_factory=dict)

    @property
    def root(self) -> RunEntry:
        assert isinstance(self.entries[0], RunEntry)
        return self.entries[0]


class Ledger:
    def __init__(self, root: RunEntry) -> None:
        self.root = root
        self.entries: dict[str, Entry] = {}
        self.revision = 0
        """Grows with every change."""
        self.unwinding: dict[str, Entry] = {}
        """The unwanted subtrees, by their tops, in which there may be something to do."""
        self.weight = 0
        self.heaviest = 0
        """Bytes of output: in all, and of the source that has most."""
        self._children: dict[str, list[Entry]] = {}
        self._by_class: dict[type[Entry], list[Any]] = {}
        self._spending = _Spending()
        """These two spare what is asked on every turn of the loop a walk through all entries."""
        self._output: dict[str, Transcript] = {}
        self._read_back: dict[str, list[Chunk]] = {}
        self._changed: dict[str, set[str]] = {}
        self._published: list[tuple[int, Report]] = []
        self._quiet = False
        self.moment: Callable[[], int] = lambda: 0
        """Numbers the workflow task that is under way."""
        self._touched_at: dict[str, int] = {}
        self.add(root)

    @classmethod
    def restore(cls, snapshot: Snapshot) -> Self:
        ledger = cls(snapshot.root)
        ledger.fill(snapshot)
        return ledger

    def fill(self, snapshot: Snapshot) -> None:
        """Take in all of a snapshot but its root, which this ledger has already."""
        with self.quietly():
            for entry in snapshot.entries[1:]:
                self.add(entry)
        for key, chunks in snapshot.output.items():
            self.write(self.entries[key], chunks)

    def snapshot(self) -> Snapshot:
        return Snapshot(
            format=FORMAT,
            entries=[entry.model_copy() for entry in self.entries.values()],
            output={
                key: self.transcript(entry).chunks()
                for key, entry in self.entries.items()
                if key in self._output or key in self._read_back
            },
        )

    # The tree.

    def children(self, entry: Entry) -> list[Entry]:
        return self._children[entry.key]

    def subtree(self, entry: Entry) -> list[Entry]:
        """`entry` and all below it, parents first."""
        found = [entry]
        for each in found:
            found += self._children[each.key]
        return found

    def ancestors(self, entry: Entry) -> Iterator[Entry]:
        while entry.parent is not None:
            entry = self.entries[entry.parent]
            yield entry

    def members(self, scope: Entry) -> Iterator[Entry]:
        """What was started in a scope, looking through gathers and races, and into steps."""
        for entry in self._children[scope.key]:
            if entry.kind != "group" and not entry.claimed:
                yield entry
            if not entry.is_scope:
                yield from self.members(entry)

    def path(self, entry: Entry) -> str:
        """Such as `east/acme`. The root's is empty."""
        line = [entry, *(each for each in self.ancestors(entry) if each.is_scope)][:-1]
        return "/".join(each.name for each in reversed(line) if each.kind != "group")

    def find(self, path: str, below: Entry | None = None) -> Entry | None:
        entry: Entry | None = below or self.root
        for name in path.split("/"):
            entry = entry and next((e for e in self.members(entry) if e.name == name), None)
        return entry

    def owns(self, entry: Entry) -> bool:
        return entry.owner == self.root.owner

    def every(self, cls: type[E]) -> Sequence[E]:
        if cls not in self._by_class:
            self._by_class[cls] = only(cls, self.entries.values())
        return self._by_class[cls]

    def owned(self, cls: type[E]) -> list[E]:
        """The entries of this class that the run answers for."""
        owner = self.root.owner
        return [entry for entry in self.every(cls) if entry.owner == owner]

    def get(self, cls: type[E], key: str | None) -> E | None:
        entry = self.entries.get(key or "")
        return entry if isinstance(entry, cls) else None

    def home(self, entry: Entry) -> RunEntry:
        """The delegation that started `entry`."""
        return next(above for above in self.ancestors(entry) if isinstance(above, RunEntry))

    def top(self, entry: Entry) -> Entry:
        """The outermost unwanted entry at or above `entry`: its wind-down covers the others."""
        for above in self.ancestors(entry):
            if above.reason is not None:
                entry = above
        return entry

    def is_unwinding(self, entry: Entry) -> bool:
        return bool(self.unwinding) and self.top(entry).key in self.unwinding

    def spent(self, scope: Entry, *, least: bool = False) -> Spend:
        """With `least`, each estimate counts at its low end."""
        if scope is self.root:
            return self._spending.total(least)
        return _total(self.subtree(scope), least)

    # Changes.

    def add(self, entry: Entry) -> None:
        self.entries[entry.key] = entry
        self._children[entry.key] = []
        for cls, found in self._by_class.items():
            if is_a(entry, cls):
                found.append(entry)
        if entry.parent is not None:
            self._children[entry.parent].append(entry)
        self._touch(entry, entry.model_fields_set)

    def change(self, entry: Entry, **fields: Any) -> None:
        fields = {name: value for name, value in fields.items() if getattr(entry, name) != value}
        for name, value in fields.items():
            setattr(entry, name, value)
        if fields:
            self._touch(entry, set(fields))

    def move(self, entry: Entry, phase: Phase, **fields: Any) -> bool:
        """Change the phase, and `fields` with it, if the table allows that."""
        if allowed := phase in MOVES[entry.phase]:
            self.change(entry, phase=phase, **fields)
        if allowed and phase == "unsent" and isinstance(entry, RunEntry) and entry.inherits:
            # It will never take over what it was to resume.
            for each in self.subtree(self.entries[entry.inherits]):
                self.change(each, phase=each.claimed or each.phase, claimed=None)
        return allowed

    def _touch(self, entry: Entry, fields: set[str]) -> None:
        self.revision += 1
        self._touched_at[entry.key] = self.moment()
        if not _SPEND.isdisjoint(fields):
            self._spending.note(entry)
        if entry.reason is not None:
            top = self.top(entry)
            self.unwinding[top.key] = top
        if not self._quiet:
            self._changed.setdefault(entry.key, {"key"}).update(fields)

    # Output.

    def write(self, entry: Entry, chunks: list[Chunk]) -> list[Chunk]:
        """Take in output. Gives what was news."""
        if not chunks:
            return []
        self.revision += 1
        transcript = self._output.setdefault(entry.key, Transcript())
        self.weight -= transcript.weight
        news = [fresh for chunk in chunks if (fresh := transcript.apply(chunk))]
        self.weight += transcript.weight
        self.heaviest = max(self.heaviest, transcript.weight)
        return news

    def set_aside(self, entry: Entry, chunks: list[Chunk]) -> None:
        """Keep what a stop read back. It counts unless the watcher has the last word."""
        if chunks:
            self._read_back.setdefault(entry.key, []).extend(chunks)

    def streamed(self, entry: Entry) -> Transcript:
        """A copy of the output, less what was set aside."""
        return Transcript(self._output.get(entry.key, Transcript()).chunks())

    def transcript(self, entry: Entry) -> Transcript:
        streamed = self._output.get(entry.key, Transcript())
        has_last_word = isinstance(entry, TaskEntry) and entry.last_word
        whole = has_last_word and len(streamed) and not streamed.has_gap
        if entry.key not in self._read_back or whole:
            return streamed
        return Transcript([*streamed.chunks(), *self._read_back[entry.key]])

    def publish(
        self, entry: Entry, chunk: Chunk | None = None, progress: str | None = None
    ) -> None:
        """Output of the workflow's own making, which only the journal can carry into history."""
        report = Report(key=entry.key, chunks=[chunk] if chunk else [], progress=progress)
        self.revision += 1
        self.write(entry, report.chunks)
        self._published.append((len(self._changed), report))

    # The journal.

    @contextmanager
    def quietly(self) -> Iterator[None]:
        """Keep changes out of the journal, because the event that causes them is in history."""
        was, self._quiet = self._quiet, True
        try:
            yield
        finally:
            self._quiet = was

    @contextmanager
    def applying_news(self, about: Iterable[str]) -> Iterator[None]:
        """Apply news of these entries, which a reader of history will apply for itself.

        The reader meets a task's news in history's order, and all of it before the task's pages.
        So where this task has already changed an entry, the two can differ, and ours is written.
        """
        now = self.moment()
        changed = [key for key in about if self._touched_at.get(key) == now]
        with self.quietly():
            yield
        for key in changed:
            for entry in self.subtree(self.entries[key]):
                self._changed.setdefault(entry.key, {"key"}).update(_ORDER_MATTERS)

    def turn_page(self) -> Page | None:
        """What has changed since the last page."""
        if not self._changed and not self._published:
            return None
        changes = [
            self.entries[key].model_dump(mode="json", include=fields)
            for key, fields in self._changed.items()
        ]
        page = Page(format=FORMAT, changes=changes, output=self._published)
        self._changed, self._published = {}, []
        return page

    def redo(self, change: dict[str, Any]) -> Entry | None:
        """Apply one change from a page. None if the entry was made in a page that is lost."""
        entry = self.entries.get(change["key"])
        patch = entry_of(change) if entry is None else entry.model_validate(change)
        with self.quietly():
            if entry is None:
                if patch.parent is None:
                    return None
                if patch.parent not in self.entries:
                    patch.parent = self.root.key
                self.add(patch)
                return patch
            self.change(entry, **{name: getattr(patch, name) for name in patch.model_fields_set})
        return entry


class _Spending:
    """A budget is checked on every turn, so only the group in which a spend changed is added up."""

    _GROUP = 64

    def __init__(self) -> None:
        self._places: dict[str, int] = {}
        self._groups: dict[int, dict[str, Entry]] = {}
        self._totals: dict[bool, dict[int, Spend]] = {False: {}, True: {}}

    def note(self, entry: Entry) -> None:
        if entry.key in self._places or _amounts(entry, False) or _amounts(entry, True):
            group = self._places.setdefault(entry.key, len(self._places) // self._GROUP)
            self._groups.setdefault(group, {})[entry.key] = entry
            for totals in self._totals.values():
                totals.pop(group, None)

    def total(self, least: bool) -> Spend:
        totals = self._totals[least]
        for group in self._groups.keys() - totals.keys():
            totals[group] = _total(self._groups[group].values(), least)
        return Spend.total([totals[group] for group in self._groups])


def _total(entries: Iterable[Entry], least: bool) -> Spend:
    return Spend.total([amount for entry in entries for amount in _amounts(entry, least)])


def _amounts(entry: Entry, least: bool) -> list[Spend]:
    """What is known of this entry's own spend."""
    own: list[Spend | None] = [entry.spend]
    if least and is_a(entry, StepEntry) and entry.attempts:
        own = [each.least or each for each in entry.attempts.values()]
    if is_a(entry, ActionEntry):
        own += entry.undo_spend.values()
    elif is_a(entry, RunEntry):
        own.append(entry.spend_below)
    return [each for each in own if each and not (each.usd is None and each.tokens is None)]
