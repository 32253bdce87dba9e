"""What an earlier version left in Temporal and in the store still works with this one.

If a replay fails here, the change would strand a run in flight: put it behind a patch id of
its own. CONTRIBUTING.md says how to add recordings. Those of a released version are never replaced.
"""

import base64
import hashlib
import json
from types import SimpleNamespace

import pytest
from temporalio.converter import DataConverter
from temporalio.worker import Replayer

from countermand import Outcome, UsageError
from countermand.addons.bulk.workflow import Blocks, BulkCancelWorkflow
from countermand.addons.stranded.workflow import StopStranded
from countermand.client.history import artifacts
from countermand.client.history.reader import History
from countermand.model import names
from countermand.model.outcome import Step, outcome_of, walk
from countermand.ops.replay import ReplayCheck
from countermand.saga.legacy import Liveness
from countermand.saga.services import Courier
from countermand.settings.config import load
from countermand.settings.converter import extend
from tests.upgrades.record import names_in_use
from tests.upgrades.recordings import (
    NAMES,
    NAMESPACE,
    RECORDED,
    STORES,
    Recording,
    environment,
    read,
    recordings,
)
from tests.upgrades.releases import COMMITS

ON_THE_CONTROL_QUEUE = [Blocks, BulkCancelWorkflow, Courier, Liveness, StopStranded]


def case(path):
    """The frameworks of the model loops take seconds to import."""
    marks = [pytest.mark.heavy] if path.name.startswith("loop-") else []
    return pytest.param(path, id=f"{path.parent.name}/{path.name.partition('.')[0]}", marks=marks)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("store")
    for store in RECORDED.glob(f"*/{STORES}"):
        for digest, content in read(store).items():
            (tmp_path / digest[:2]).mkdir(exist_ok=True)
            (tmp_path / digest[:2] / digest).write_bytes(base64.b64decode(content))
    agents = {"agent": {"a2a": "http://127.0.0.1:1"}, "shop": {"mcp": "http://127.0.0.1:1"}}
    return load({"agents": agents, "store": {"folder": tmp_path}})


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


def in_the_words_of_0_2(ledger):
    """A step with no undo that began and did not complete was not yet called `attempted`."""
    outcome = outcome_of(ledger)
    parts = dict(walk(outcome))
    for entry in ledger.entries.values():
        step = parts.get(ledger.path(entry))
        if isinstance(step, Step) and step.effect == "attempted":
            assert entry.undo is None and entry.phase in ("failed", "canceled")
            step.effect = "kept" if entry.overdue and entry.phase == "canceled" else "none"
    return outcome


@pytest.mark.parametrize("path", [case(path) for path in recordings()])
async def test_this_version_takes_the_run_over_and_reads_it_as_before(path, config, monkeypatch):
    for name, value in environment("http://127.0.0.1:1/v1").items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("TEMPORAL_DEBUG", "1")  # Or a busy machine is taken for a deadlock.
    recording = Recording.load(path)
    started = recording.history.events[0].workflow_execution_started_event_attributes
    if started.task_queue.name.endswith(names.control_queue("")):
        converter = extend(DataConverter.default, config)
        replayer = Replayer(workflows=ON_THE_CONTROL_QUEUE, data_converter=converter)
        await replayer.replay_workflow(recording.history)
        return
    rehearsal = ReplayCheck([recording.module], config, NAMESPACE)
    assert (await rehearsal.check(recording.history)).problem is None
    if recording.told is not None:
        read_as = in_the_words_of_0_2 if path.parent.name in ("0.1.0", "0.2.0") else outcome_of
        told = read_as((await read_journal(recording.history, config)).ledger)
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


@pytest.mark.parametrize(
    "version", sorted({*COMMITS, *(p.parent.name for p in recordings())} - {"0.1.0"})
)
def test_the_recordings_hold_every_patch_and_workflow_type_of_their_version(version):
    patches, workflows = set(), set()
    for path in recordings():
        for event in Recording.load(path).history.events if path.parent.name == version else ():
            workflows.add(event.workflow_execution_started_event_attributes.workflow_type.name)
            marker = event.marker_recorded_event_attributes
            if marker.marker_name == "core_patch":
                patches.add(json.loads(marker.details["patch-data"].payloads[0].data)["id"])
    wanted = json.loads((RECORDED / version / NAMES).read_text())
    assert wanted["patches"] and set(wanted["patches"]) - patches == set()
    assert wanted["workflows"] and set(wanted["workflows"]) - workflows == set()


def test_the_recorder_still_finds_each_name_that_a_version_had():
    found = names_in_use()
    for listed in RECORDED.glob(f"*/{NAMES}"):
        for kind, had in json.loads(listed.read_text()).items():
            assert set(had) - set(found[kind]) <= {names.LIVENESS}


async def test_a_journal_in_a_later_format_is_refused_and_not_misread(config):
    history = Recording.load(next(p for p in recordings() if p.name == "working.json.gz")).history
    for event in history.events:
        memo = event.workflow_properties_modified_event_attributes.upserted_memo.fields
        if names.JOURNAL in memo:
            page = memo[names.JOURNAL]
            page.data = page.data.replace(b'"format":1', b'"format":99')
    with pytest.raises(UsageError, match="format 99; upgrade Countermand"):
        await read_journal(history, config)
