"""What a run's journal says that its code did, for a replay of that code to hold to.

Temporal's replay compares only the kinds and ids of commands. So code that draws a random id, or
that a deploy has changed, can replay with other values than its work was given. The journal has
the real ones.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from countermand.model.entry import ActionEntry, Entry, TaskEntry, entry_of
from countermand.model.journal import Write
from countermand.model.ledger import Ledger, Page
from countermand.model.text import some
from countermand.model.transcript import Chunk
from countermand.model.values import Spend

_FACTS = (
    *("target", "input", "host", "conversation"),
    *("undo", "result_key", "declared", "digest", "adopt", "origin"),
)
"""What was done, and how it is reversed. Time-outs and the like are for today's code to say."""
_OF_A_QUESTION = ("question", "choices", "tool", "arguments", "answer_schema", "continues")


class Recorded:
    def __init__(self) -> None:
        self.computed: dict[str, dict[str, Any]] = {}
        """By key: what the replay gave, for the fields in which the journal's value was kept."""
        self._sizes: list[int] = []
        """Of each write: how many pages it took if it was large, and otherwise 0."""
        self._abridged: list[bool] = []
        self._writes = 0
        self._entries: dict[str, dict[str, Any]] = {}
        """What is written of the entries that the code has yet to make."""
        self._given_otherwise: list[ActionEntry] = []
        self._names: set[tuple[str | None, str | None]] = set()
        self._chunks: dict[tuple[str, str], Chunk] = {}
        self._spends: defaultdict[str, list[Any]] = defaultdict(list)
        self._spends_written: Counter[str] = Counter()

    def read(self, writes: list[Write], ledger: Ledger) -> None:
        """Take in the journal so far: before a replay, and when a cached run has to catch up."""
        if not (new := writes[len(self._sizes) :]):
            return
        self._sizes += [len(write.pages) * write.is_large for write in new]
        self._abridged += [write.is_abridged for write in new]
        for page in (page for write in new for page in write.pages):
            for change in page.changes:
                key = change["key"]
                if "kind" in change or key in self._entries or key in ledger.entries:
                    self._entries.setdefault(key, {}).update(change)
                if "spend" in change:
                    self._spends[key].append(change["spend"])
            for _, report in page.output:
                self._chunks |= {(report.key, chunk.id): chunk for chunk in report.chunks}
        self._names |= {(each.get("parent"), each.get("name")) for each in self._entries.values()}
        # Another worker may have sent, with values of its own, what this one had only entered.
        for entry in ledger.subtree(ledger.root)[1:]:
            if written := self._entries.pop(entry.key, None):
                facts = [name for name in (*_FACTS, "cwd") if name in written]
                self._hold_to(entry, entry.model_validate(written), facts)

    def restore(self, entry: Entry) -> str | None:
        """Give a new entry what it had. If the code now does other work here, say so."""
        if (written := self._entries.pop(entry.key, None)) is None:
            return self._repeat_in(entry)
        was = entry_of(written)
        is_renamed = entry.name != was.name and not entry.is_raw
        if entry.kind != was.kind or (is_renamed and (entry.parent, entry.name) in self._names):
            return f"the run started {was.name} where this code starts {entry.name}"
        facts = _FACTS + _OF_A_QUESTION * (entry.kind == "question") + ("name",) * is_renamed
        facts += ("cwd",) * ("cwd" in written)  # Version 0.2.0 did not write it.
        self._hold_to(entry, was, facts)
        return None

    def was_asked(self, key: str, tool: str, number: int) -> bool | None:
        """Whether the next entry, which has this key, was the approval of this call of a tool.

        None if the journal does not say. A condition might now decide otherwise.
        """
        written = self._entries.get(key)
        if written is None or (written.get("kind") == "question" and "tool" not in written):
            return None
        return (written.get("tool"), written.get("call_number")) == (tool, number)

    def _repeat_in(self, new: Entry) -> str | None:
        """The code believes that some work had another argument, and now comes to the real one."""
        for done in self._given_otherwise if isinstance(new, ActionEntry) else ():
            is_same = (done.target, done.input) == (new.target, getattr(new, "input", None))
            if (
                is_same
                and "input" in self.computed.get(done.key, ())
                and done.phase not in ("queued", "unsent")
            ):
                return (
                    f"{new.name} would repeat {done.name}, for which this code has computed "
                    "another argument; does it loop over a set?"
                )
        return None

    def _hold_to(self, entry: Entry, was: Entry, facts: Iterable[str]) -> None:
        fields = type(entry).model_fields
        differing = [n for n in facts if n in fields and getattr(entry, n) != getattr(was, n)]
        if isinstance(was, TaskEntry) and "conversation" in differing:
            was.context_id = was.conversation
            differing.append("context_id")
        for name in differing:
            self.computed.setdefault(entry.key, {}).setdefault(name, getattr(entry, name))
            setattr(entry, name, getattr(was, name))
            if name == "input" and isinstance(entry, ActionEntry) and entry.input is not None:
                self._given_otherwise.append(entry)
            if name not in was.model_fields_set:
                entry.model_fields_set.discard(name)

    def renew(self, ledger: Ledger, entry: Entry) -> None:
        """For work that leaves only after the replay, and so with the values of the replay."""
        computed = self.computed.pop(entry.key, {})
        computed.pop("name", None)
        ledger.change(entry, **computed)

    def emitted(self, scope: Entry, chunk: Chunk) -> Chunk:
        return self._chunks.pop((scope.key, chunk.id), chunk)

    def next_write(self) -> int | None:
        """Each page is a command, so a replay must write as many, whatever their size is today.

        Gives 0 for a write that was not large, and None for one that is not in the journal.
        """
        self._writes += 1
        return self._sizes[self._writes - 1] if self._writes <= len(self._sizes) else None

    def was_abridged(self) -> bool | None:
        """Whether the write that `next_write` last told of was. None if that is not known."""
        return self._abridged[self._writes - 1] if self._writes <= len(self._abridged) else None

    def correct_spend(self, ledger: Ledger, page: Page) -> None:
        """A page has each scope's total, and a replay writes the same pages in the same order."""
        for key in (change["key"] for change in page.changes if "spend" in change):
            number = self._spends_written[key]
            self._spends_written[key] += 1
            for total in self._spends[key][number : number + 1]:
                with ledger.quietly():
                    spend = None if total is None else Spend.model_validate(total)
                    ledger.change(ledger.entries[key], spend=spend)

    def warnings(self, ledger: Ledger) -> list[str]:
        changed = [key for key, computed in self.computed.items() if "input" in computed]
        paths = some([ledger.path(ledger.entries[key]) for key in changed], 5)
        warning = (
            f"on a replay, its code computed another argument for {paths}: undos get the one that "
            "was really given, but the code has gone on with the other"
        )
        return [warning] if changed else []
