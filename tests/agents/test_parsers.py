"""Whatever is fed to a parser, it gives a value that can be stored, or an error of its own."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from countermand import ConfigError
from countermand.agents.a2a import dialects
from countermand.agents.a2a.agno_dialect import Agno
from countermand.agents.a2a.errors import refusal
from countermand.agents.acp import output as acp_output
from countermand.agents.acp.wire import Wire
from countermand.agents.runtime.endings import ending
from countermand.agents.runtime.errors import AgentError
from countermand.agents.runtime.json_values import fields
from countermand.agents.runtime.output import Output
from countermand.agents.secrets.scrubber import Scrubber
from countermand.model.calls import Report
from countermand.model.inputs.durations import seconds
from countermand.model.messages import CancelRequest
from countermand.settings.config import Config, load
from countermand.settings.documents import Document
from tests.model.cases import Tape, cases
from tests.support.samples import CONFIG, ODD, RESULTS, UPDATES, YAML, assert_storable, spoilt

tapes = st.binary(min_size=24, max_size=24).map(Tape)


def test_the_config_that_is_spoilt_below_is_read_whole_as_it_is():
    config = load(CONFIG)
    assert (config.agents["a"].patience, config.sweep_every) == (300, 60)
    assert config.agents["b"].acp == ["agent", "--acp"]


def assert_loads_or_says_where(folder, content):
    (path := folder.getbasetemp() / "countermand.yaml").write_bytes(content)
    try:
        config = load(path)
    except ConfigError as error:
        assert str(error).startswith(str(path))
    else:
        assert config.sweep_every >= 0
        given = Document.read(path).value or {}
        assert given.keys() <= {*Config.model_fields} or None in given.values()
        assert config.agents.keys() == (given.get("agents") or {}).keys()


@cases(200)
@given(tape=tapes)
def test_a_config_with_wrong_values_is_refused_by_name(tmp_path_factory, tape):
    assert_loads_or_says_where(tmp_path_factory, json.dumps(spoilt(CONFIG, tape)).encode())


@cases(400)
@given(tape=tapes, noise=st.binary(max_size=8))
def test_a_config_that_is_not_yaml_is_refused_by_name(tmp_path_factory, tape, noise):
    text = "".join(tape.one(*YAML) for _ in range(tape.one(*range(12))))
    assert_loads_or_says_where(tmp_path_factory, noise * tape.once_in(8) + text.encode())


DIALECTS = [dialects.JsonRpc, dialects.JsonRpc03, dialects.HttpJson, Agno]


@pytest.mark.parametrize("kind", DIALECTS)
def test_the_a2a_reply_that_is_spoilt_below_is_read_whole_as_it_is(kind):
    document = RESULTS[0] if kind is dialects.HttpJson else {"result": RESULTS[0]}
    report = ending(kind("http://127.0.0.1:1/a2a/agents/x").task(document), Output(limit=10**6))
    assert (report.task_id, report.context_id, report.state) == ("t", "c", "completed")
    assert report.chunks[0].parts[0].text == "t"


@cases(600)
@given(tapes)
def test_an_a2a_reply_is_read_or_is_a_broken_reply(tape):
    kind, result = tape.one(*DIALECTS), tape.one(*RESULTS)
    dialect = kind("http://127.0.0.1:1/a2a/agents/x")
    document = spoilt(result if kind is dialects.HttpJson else {"result": result}, tape)
    with suppress(AgentError):
        update = tape.one(dialect.event, dialect.task)(document)
        assert_storable(report := ending(update, Output(limit=10**6)))
        text = json.dumps(document).lower()
        assert report.task_id is None or json.dumps(report.task_id).lower().strip('"') in text
        assert report.state != "completed" or "completed" in text or update.state is None


def test_a2a_data_is_read_to_64_levels_and_is_a_broken_reply_past_them():
    def read(levels):
        part = {"data": json.loads("[" * levels + "]" * levels)}
        task = {"id": "t", "status": {"state": "completed"}, "artifacts": [{"parts": [part]}]}
        return dialects.HttpJson("http://127.0.0.1:1").task(task)

    assert_storable(ending(read(64), Output(limit=10**6)))
    with pytest.raises(AgentError, match="nested more than 64 deep"):
        read(65)


@cases(150)
@given(tapes)
def test_an_a2a_error_status_is_never_taken_for_a_success(tape):
    body = {"error": {"code": -32001, "message": "m", "details": [{"reason": "TASK_NOT_FOUND"}]}}
    trouble = refusal(status := tape.one(302, 400, 424, 429, 500, 599), spoilt(body, tape))
    assert f"HTTP {status}" in str(trouble)
    assert not trouble.declined or status in (400, 429)
    assert_storable(Report(detail=str(trouble)))


@cases(400)
@given(tapes, st.binary(max_size=20))
def test_an_acp_agent_can_print_anything_and_the_next_line_is_still_read(tape, noise):
    reports, scrub = [], Scrubber([])
    output = acp_output.Output(reports.append, scrub)
    wire = Wire(lambda _: None, lambda message: output.take(fields(message.get("params"))), scrub)
    lines = [spoilt({"method": "m", "params": tape.one(*UPDATES)}, tape) for _ in range(2)]
    lines.append({"method": "m", "params": UPDATES[0] | {"messageId": "the last"}})
    stream = b"\n".join([noise, *(json.dumps(line).encode() for line in lines), b""])
    cut = tape.one(*range(len(stream)))
    wire.feed(stream[:cut])
    wire.feed(stream[cut:])
    assert reports[-1].chunks[0].parts[0].text == "t"
    for report in reports:
        assert_storable(report)


@cases(150)
@given(tapes)
def test_a_cancel_is_never_lost_to_its_argument(tape):
    sound = {"code": "c", "by": "b", "note": "n", "child": "x", "stop_by": 1.0}
    request = CancelRequest.read(given := spoilt(sound, tape))
    assert request.code
    for name in sound.keys() & (given.keys() if isinstance(given, dict) else ()):
        assert given[name] != sound[name] or getattr(request, name) == sound[name]
    assert CancelRequest.model_validate_json(request.model_dump_json()) == request


@cases(150)
@given(st.integers(0, 99), st.integers(0, 99), st.integers(0, 999), st.sampled_from(["", " "]))
def test_a_duration_is_the_sum_of_its_terms(hours, minutes, millis, gap):
    text = f"{hours}h{gap}{minutes}{gap}m{gap}{millis}ms"
    assert seconds(text) == pytest.approx(hours * 3600 + minutes * 60 + millis / 1000)


@cases(150)
@given(st.text("0123456789.-e smhdin٣²", max_size=8) | st.floats() | st.sampled_from(ODD))
def test_a_duration_is_finite_or_refused(value):
    try:
        total = seconds(value)
    except ValueError as error:
        assert "duration" in str(error)
        assert not (isinstance(value, str) and value.isdecimal() and int(value) < 10**8)
    else:
        assert 0 <= total <= 3650 * 86400
        assert total == value if not isinstance(value, str) else any(map(str.isdigit, value))
