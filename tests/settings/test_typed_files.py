"""Nothing that a person types in a job, an input or the config is silently misread."""

from decimal import Decimal

import pytest
from pydantic import BaseModel, ConfigDict

from countermand import Saga, UsageError, delegation
from countermand.builtin.fanout.job import Job
from countermand.cli.options import read_input
from countermand.model.inputs.durations import seconds
from countermand.settings.config import load


class Address(BaseModel):
    postcode: str = ""


class Notes(BaseModel):
    model_config = ConfigDict(extra="allow")


class Order(BaseModel):
    item: str = "a default"
    price: Decimal = Decimal(0)
    count: int = 1
    to: Address = Address()
    notes: Notes = Notes()
    data: dict = {}


@delegation
async def ordering(saga: Saga, order: Order) -> str:
    return order.item


@pytest.fixture
def typed(tmp_path):
    def read(text, shape=Order):
        (tmp_path / "in.yaml").write_text(text)
        return read_input(f"@{tmp_path / 'in.yaml'}", shape)

    return read


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("item: 4.10\nprice: 4.10\ncount: 007", {"item": "4.10", "price": 4.1, "count": 7}),
        ("to: {postcode: 0123}", {"to": {"postcode": "0123"}}),
        ("item: 1e3\ndata: {weight: 1.50}", {"item": "1e3", "data": {"weight": 1.5}}),
        ("item: 'Fix #12' # why\ncount: 2 #why", {"item": "Fix #12", "count": 2}),
        ("item: C# and a#b", {"item": "C# and a#b"}),
        ("notes: {anything: 1}", {"notes": {"anything": 1}}),
    ],
)
def test_a_value_is_read_as_it_was_meant(typed, text, value):
    assert typed(text) == value


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("item: Book seat #12 today", ":1: YAML would drop all from the # on; put the text in"),
        ("item: Post to #general", ":1: YAML would drop"),
        ("data:\n  colour: #fff", ":2: YAML would drop"),
        ("data: {phone: +351912345678}", "data.phone: .351912345678 would be read as a number"),
        ("data: {codes: [0123]}", "data.codes.0: 0123 would be read as a number; put it in quotes"),
        ("count: 2\nItem: x", ":2: Item: there is no such key; did you mean item"),
        ("to: {postcod: x}", "to.postcod: there is no such key; did you mean postcode"),
        ("price: .nan", "price: JSON has no NaN"),
        ('{"data": {"x": NaN}}', "data.x: JSON has no NaN"),
        ('{"price": 1e999}', "price: JSON has no NaN or infinity"),
    ],
)
def test_what_would_be_misread_is_refused_with_its_cause(typed, text, fault):
    with pytest.raises(UsageError, match=fault):
        typed(text)


@pytest.mark.parametrize("word", ["none", "None", "N/A", "nothing"])
def test_a_word_for_no_undo_is_not_sent_as_one(typed, word):
    with pytest.raises(UsageError, match="undo: give the message that undoes the call, or leave"):
        typed(f"calls: [{{agent: a, message: go, undo: {word}}}]", Job)


def test_a_command_and_its_variables_are_the_text_that_was_typed(tmp_path):
    text = "agents: {a: {acp: [sh, -c, 'x ${HOME}', 4.10, 007], env: {V: 1.0, ID: +12}}}"
    (tmp_path / "c.yaml").write_text(text)
    agent = load(tmp_path / "c.yaml").agents["a"]
    assert (agent.acp[2:], agent.env) == (["x ${HOME}", "4.10", "007"], {"V": "1.0", "ID": "+12"})


@pytest.mark.parametrize(
    "agent",
    [{"a2a": "http://h/${TOKEN}"}, {"acp": ["x"], "env": {"A": "${TOKEN}"}}, {"acp": ["${TOKEN}"]}],
)
def test_a_variable_that_would_stay_as_it_is_written_is_refused(agent):
    with pytest.raises(UsageError, match=r"\$\{TOKEN\} is not expanded here"):
        load({"agents": {"a": agent}})


@pytest.mark.parametrize(
    ("text", "length"),
    [("1 hour", 3600), ("30 seconds", 30), ("1 hour and 30 mins", 5400), ("2 Days, 1s", 172801)],
)
def test_a_duration_may_be_in_words(text, length):
    assert seconds(text) == length


@pytest.mark.heavy
async def test_the_command_line_names_an_unknown_key_and_a_program_may_send_one(fleet):
    await fleet.serve(ordering)
    for command in (("start", "ordering"), ("run", f"{__name__}:ordering")):
        done = await fleet.cli(*command, "--input", '{"Item": "tea"}')
        assert done.code == 2 and "Item: there is no such key; did you mean item?" in done.err
    run = await fleet.start("ordering", {"item": "tea", "sent_by": "a program"})
    assert (await run.outcome()).result == "tea"


async def test_text_with_accents_works_under_an_ascii_locale(fleet):
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = await fleet.cli("run", f"{__name__}:ordering", "--input", '{"item": "café"}', env=plain)
    assert done.code == 0 and '"café"' in done.out


@pytest.mark.parametrize(
    ("text", "fault"),
    [("host: " + "[" * 200, "nested too deeply"), (f'{{"{"k" * 9000}": 1}}', "no such key")],
    ids=["deep", "long"],
)
def test_an_outsize_mistake_gets_a_short_message(tmp_path, text, fault):
    (path := tmp_path / "countermand.yaml").write_text(text)
    with pytest.raises(UsageError, match=fault) as raised:
        load(path)
    assert len(str(raised.value)) < 1000
