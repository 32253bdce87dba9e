"""What an earlier version left in Temporal and in the store still works with this one.

If a replay fails here, the change would strand a run in flight: put it behind `workflow.patched`.
`python -m tests.upgrades.record` adds recordings. Those of a released version are never replaced.
"""

import base64
import hashlib
from types import SimpleNamespace

import pytest
from temporalio.converter import DataConverter

from countermand import Outcome, UsageError
from countermand.client import artifacts
from countermand.client.history import History
from countermand.model import names
from countermand.model.outcome import outcome_of, walk
from countermand.ops.replay import ReplayCheck
from countermand.settings.config import load
from countermand.settings.converter import extend
from tests.upgrades import delegations
from tests.upgrades.recordings import NAMESPACE, STORE, Recording, read, recordings

every_recording = pytest.mark.parametrize(
    "path", recordings(), ids=lambda path: f"{path.parent.name}/{path.name.partition('.')[0]}"
)


@pytest.fixture
def config(tmp_path):
    for release in {path.parent for path in recordings()}:
        for digest, content in read(release / STORE).items():
            (tmp_path / digest[:2]).mkdir(exist_ok=True)
            (tmp_path / digest[:2] / digest).write_bytes(base64.b64decode(content))
    return load({"agents": {"agent": {"a2a": "http://127.0.0.1:1"}}, "store": {"folder": tmp_path}})


def client_with(history, config):
    """As much of a Temporal client as it takes to read one history."""

    async def events(**_):
        for event in history.events:
            yield event

    return SimpleNamespace(
        namespace=NAMESPACE,
        data_converter=extend(DataConverter.default, config),
        get_workflow_handle=lambda *_, **__: SimpleNamespace(fetch_history_events=events),
    )


async def read_journal(history, config):
    return await History(client_with(history, config), history.workflow_id, history.run_id).read()


def known_to(old, new):
    """`new`, less the fields that have been added since `old` was written."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: known_to(old[key], value) for key, value in new.items() if key in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(known_to, old, new))
    return new


@every_recording
async def test_this_version_takes_the_run_over_and_reads_it_as_before(path, config):
    recording, rehearsal = Recording.load(path), ReplayCheck([delegations], config, NAMESPACE)
    assert (await rehearsal.check(recording.history)).problem is None
    if recording.told is not None:
        told = outcome_of((await read_journal(recording.history, config)).ledger)
        assert known_to(recording.told, told.model_dump(mode="json")) == recording.told
        replayed = outcome_of(rehearsal.ledger)
        assert [path for path, _ in walk(replayed)] == [path for path, _ in walk(told)]


async def test_stored_outcomes_and_their_references_are_read_back(config):
    settled = [each for each in map(Recording.load, recordings()) if each.memo]
    references = 0
    for recording in settled:
        outcome = Outcome.model_validate(recording.memo)
        assert recording.memo["format"] == 1
        assert known_to(recording.memo, outcome.model_dump(mode="json")) == recording.memo
        client = client_with(recording.history, config)
        whole = [await artifacts.resolve(client, artifact) for artifact in outcome.artifacts]
        assert [hashlib.sha256(a.text.encode()).hexdigest() for a in whole] == recording.artifacts
        references += sum(bool(part.ref) for each in outcome.artifacts for part in each.parts)
    assert references


def test_the_recordings_cover_every_phase():
    told = [each.told for each in map(Recording.load, recordings()) if each.told]
    states = {"working", "input-required", "canceling", "completed", "canceled", "failed"}
    assert {outcome["state"] for outcome in told} == states
    assert {step["effect"] for outcome in told for step in outcome["steps"]} >= {
        *("kept", "undoing", "undone", "undo-failed", "irreversible")
    }


async def test_a_journal_in_a_later_format_is_refused_and_not_misread(config):
    history = Recording.load(next(p for p in recordings() if p.name == "working.json.gz")).history
    for event in history.events:
        memo = event.workflow_properties_modified_event_attributes.upserted_memo.fields
        if names.JOURNAL in memo:
            page = memo[names.JOURNAL]
            page.data = page.data.replace(b'"format":1', b'"format":99')
    with pytest.raises(UsageError, match="format 99; upgrade Countermand"):
        await read_journal(history, config)
