"""Which undos must wait for which.

Undos run latest first, one at a time. Two may run side by side if they are in different branches
of one gather, race or quorum, or if the code has declared both `independent`.
"""

from collections import Counter, defaultdict
from itertools import pairwise

from countermand.model import limits
from countermand.model.entry import ActionEntry, Entry, GroupEntry
from countermand.model.ledger import Ledger


class UndosAhead:
    """The undos that are running, or that are due before the one that is asked about."""

    def __init__(self, ledger: Ledger, top: Entry) -> None:
        self._ledger = ledger
        self._top = top
        self.hold_up_all = False
        """No further undo below `top` can begin. Asking this first spares a long ledger a scan."""
        self._count = 0
        self._all: defaultdict[str, set[str]] = defaultdict(set)
        """By the key of an entry: the places of its children that have such an undo."""
        self._dependent: defaultdict[str, set[str]] = defaultdict(set)
        """The same, less the undos that are declared independent."""
        self._running: Counter[str] = Counter()
        """By the key of an entry: how many run below it."""

    def __bool__(self) -> bool:
        return self._count > 0

    def add(self, entry: ActionEntry) -> None:
        self._count += 1
        for below, above in pairwise((entry, *self._ledger.ancestors(entry))):
            self._all[above.key].add(_place(below, above))
            self._running[above.key] += entry.undo_state == "running"
            if not entry.independent:
                self._dependent[above.key].add(_place(below, above))
        is_full = self._running[self._top.key] >= limits.UNDOS
        is_in_line = entry.parent == self._top.key and not entry.independent
        self.hold_up_all |= is_full or is_in_line

    def hold_up(self, entry: ActionEntry) -> bool:
        """Whether the undo of `entry` must wait for any of them."""
        if entry.wait_for_clean:
            return bool(self)
        ahead = self._dependent if entry.independent else self._all
        for below, above in pairwise((entry, *self._ledger.ancestors(entry))):
            if not ahead[above.key] <= {_place(below, above)}:
                return True
            limit = above.limit if isinstance(above, GroupEntry) else None
            if limit is not None and self._running[above.key] >= limit:
                return True
        return False


def _place(below: Entry, above: Entry) -> str:
    """Undos wait for those in another place. A group's branches and delegations share one."""
    is_branch = above.kind == "group" and below.kind in ("branch", "delegation")
    return above.key if is_branch else below.key
