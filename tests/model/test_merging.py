"""A parent may read a child's ledger more than once, and the newer copy of each entry stays."""

import pytest

from countermand.model.entry import RunEntry, StepEntry
from countermand.model.ledger import Ledger, Snapshot
from countermand.model.messages import ChildSnapshot
from countermand.model.recovery import apply_snapshot
from countermand.model.reports import merge_child


def delegation(name, parent=None):
    return RunEntry(key=name, kind="delegation", run_id=name, parent=parent, owner=parent or name)


def seen(owner, phase):
    step = StepEntry(key="step", parent="grandchild", owner=owner, phase=phase)
    return Snapshot(
        format=1, entries=[delegation("child"), delegation("grandchild", "child"), step]
    )


@pytest.mark.parametrize(
    ("first", "then", "stays"),
    [
        (("grandchild", "running"), ("child", "completed"), ("child", "completed")),
        (("root", "completed"), ("child", "running"), ("root", "completed")),
    ],
)
def test_the_copy_of_the_higher_owner_is_the_newer(first, then, stays):
    ledger = Ledger(delegation("root"))
    ledger.add(delegation("child", "root"))
    merge_child(ledger, seen(*first))
    merge_child(ledger, seen(*then))
    assert (ledger.entries["step"].owner, ledger.entries["step"].phase) == stays


def test_a_reading_of_a_child_that_the_journal_has_yet_to_name_changes_nothing():
    ledger = Ledger(delegation("root"))
    apply_snapshot(ledger, ChildSnapshot(key="child", ledger=seen("child", "running")))
    assert list(ledger.entries) == ["root"]
