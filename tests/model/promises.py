"""The promises, as checks that a simulated run makes on itself as it goes."""

from collections import Counter

from countermand.model import entry_status, winddown
from countermand.model.entry import ActionEntry, only
from countermand.model.outcome import outcome_of, walk
from countermand.model.values import Reason

_SLACK = 10
"""Seconds past the grace: for a late stop, a watcher's last word, a child's own undos."""


def _line(run, entry):
    return [entry, *run.ledger.ancestors(entry)]


def is_to_be_kept(run, entry):
    return entry.key in run.kept and entry.phase == "completed" and entry.error is None


def a_repeat_changes_nothing(run):
    before = run.ledger.revision
    winddown.abandon(run.ledger, run.root, Reason(code="a-later-one"), run.now)
    assert run.ledger.revision == before, "a second cancel changed the ledger"


def the_first_reason_stays(run):
    for key, entry in run.ledger.entries.items():
        if key in run.reasons and not (run.following and entry is run.root):
            assert entry.reason == run.reasons[key], f"the reason of {key} changed"
        elif entry.reason is not None:
            run.reasons[key] = entry.reason


def nothing_unwanted_starts(run, entry):
    unwanted = [each.key for each in _line(run, entry) if each.reason is not None]
    assert not unwanted, f"{entry.key} could still start, though {unwanted} is cancelled"


def all_are_told_at_once(run):
    for key, fact in run.facts.items():
        entry = run.ledger.entries.get(key)
        if entry is None or not run.ledger.owns(entry) or not entry.live:
            continue
        if entry.on_cancel != "cancel":
            assert ("stop", key) not in run.orders, f"{key} was to be left alone"
        elif fact.working and any(each.reason for each in _line(run, entry)):
            assert ("stop", key) in run.orders, f"{key} has not been told to stop"


def an_undo_has_its_turn(run, entry):
    ledger, fact = run.ledger, run.facts[entry.key]
    assert any(each.reason for each in _line(run, entry)), f"{entry.key} is still wanted"
    assert ledger.owns(entry), f"{entry.key} is another run's to undo"
    assert not is_to_be_kept(run, entry), f"{entry.key} is undone, though it was to be kept"
    assert entry.step_key == fact.key, f"{fact.key} is undone under the key {entry.step_key}"
    assert not fact.working, f"the undo of {entry.key} overtakes its action"
    assert not fact.undos or run.following, f"{entry.key} is undone twice"
    for other in filter(ledger.owns, ledger.subtree(ledger.top(entry))):
        if other is entry:
            continue
        assert other not in run.undoing, f"{entry.key} is undone beside {other.key}"
        if other.live and not other.detached and other.resolved is None:
            assert run.now >= other.stop_by, f"{entry.key} is undone before {other.key} stops"
        theirs = run.facts.get(other.key)
        if other.order < entry.order or theirs is None or other.resolved or entry.released:
            continue
        owed = getattr(other, "undo", None) and theirs.happened and not theirs.undos
        owed = owed and not is_to_be_kept(run, other)
        if owed and not other.live:
            assert other.undo_state, f"{entry.key} is undone before the later {other.key}"
        if entry.wait_for_clean and ledger.entries[entry.parent] in _line(run, other):
            busy = theirs.working and not other.detached
            assert not (owed or busy), f"{entry.key} did not wait for {other.key} to be clean"
        if run.root.committed is not None and ledger.top(entry) is run.root:
            is_final = getattr(other, "declared", None) == "irreversible"
            taken = is_final and theirs.happened and other.order[0] >= run.root.committed
            assert not taken, f"{entry.key} is undone though {other.key} took effect"


def nothing_produced_is_thrown_away(run, ledger, outcome):
    kept = {each.source.rpartition("/")[2]: each for each in outcome.artifacts}
    assert len(kept) == len(outcome.artifacts), "an artifact is there twice"
    reached = {}
    for report in run.heard:
        for chunk in report.chunks:
            reached[report.key] = max(reached.get(report.key, 0), chunk.end)
    assert kept.keys() == reached.keys(), "an artifact is missing or made up"
    for key, artifact in kept.items():
        task = run.facts[key]
        assert artifact.text == task.text[: reached[key]], f"the output of {key} is not as sent"
        assert not artifact.complete or task.end == "completed", f"{key} did not complete"


def settling_is_bounded(run, began):
    assert run.undoing or run.wake_at is not None, "the wind-down waits for ever"
    assert run.undoing or run.now < run.wake_at <= began + 30 + _SLACK, "it outlasts the grace"


def no_silent_second_task(task):
    assert task.may_send, f"{task.key} is sent again though its first send may have arrived"


def no_more_is_claimed_than_is_known(run, ledger, outcome):
    assert outcome.settled and outcome.clean is not None
    excused = ()
    for path, item in walk(outcome):
        entry = ledger.find(path)
        fact, stop = run.facts.get(entry.key), getattr(item, "stop", None)
        if stop == "detached" or item.effect == "resolved":
            excused += (f"{path}/",)
        if fact is None or f"{path}/".startswith(excused):
            continue
        if stop == "not-started":
            assert not fact.happened, f"{path} did start"
        if stop in ("confirmed", "finished"):
            assert not fact.working, f"{path} has not stopped"
        if item.effect == "undone":
            assert fact.undos, f"{path} is not undone"
        if item.effect in ("kept", "irreversible") and entry.phase == "completed":
            assert fact.happened and not fact.undos, f"{path} is not there"
        if item.effect == "none" and (entry.undo or entry.declared == "irreversible"):
            assert not fact.happened, f"{path} had an effect"
        if not outcome.clean:
            continue
        assert not fact.working, f"clean, but {path} is working"
        unwanted = any(each.reason for each in [entry, *ledger.ancestors(entry)])
        unwanted = unwanted and not is_to_be_kept(run, entry)
        if getattr(entry, "undo", None) and unwanted and not _left_to_its_child(ledger, entry):
            assert fact.undos or not fact.happened, f"clean, but {path} is not undone"
        left = any(report.key == entry.key and report.unclean for report in run.heard)
        assert not left, f"clean, but {path} said that it left something"


def _left_to_its_child(ledger, entry):
    """A completed child delegation is undone only if it was adopted, or has not won its race."""
    child = ledger.entries[entry.parent]
    completed = child.kind == "delegation" and child.phase == "completed"
    return completed and child is not ledger.root and not (child.adopt or child.provisional)


def each_effect_has_one_owner(chain, ledger):
    """All that stands of the whole chain is kept by one entry of its latest run."""
    keeping = Counter(
        entry.step_key
        for entry in only(ActionEntry, ledger.entries.values())
        if entry_status.effect(entry) == "kept" and entry.undo
    )
    for fact in chain.undoable():
        stands = fact.happened and not fact.undos
        assert keeping[fact.key] >= stands, f"{fact.key} stands, and has no owner"
        assert keeping[fact.key] <= stands, f"{fact.key} has an owner too many"


def what_is_reused_stands(fact):
    assert fact.happened and not fact.undos, f"{fact.key} is reused, though it was undone"


def nothing_irreversible_is_repeated(chain, entry):
    for fact in chain.irreversible[entry.target, entry.fingerprint]:
        assert not fact.happened, f"{entry.key} repeats the irreversible {fact.key}"


def history_says_the_same(run):
    """`show`, the follow-up and the sweep all go by history, not by the workflow's memory."""

    def standing(outcome):
        items = [(path, item.effect, getattr(item, "stop", None)) for path, item in walk(outcome)]
        return outcome.state, outcome.clean, items, outcome.artifacts

    read = standing(outcome_of(run.reader.ledger))
    assert read == standing(run.outcomes[-1]), "history tells another story than the workflow"
