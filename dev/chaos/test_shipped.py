"""The explorer, over the delegations that this fleet ships."""

import sys
from itertools import count

import pytest

from activities.code_race import Challenge
from activities.research import Brief
from activities.trip import Order
from countermand.testing import Behaviour, ScriptedModel, SimulatedACPAgent, Turn, explore
from dev.demos.code_race import git, new_repo
from workflows.code_race import code_race
from workflows.research import research
from workflows.supervisor import supervisor
from workflows.trip import trip

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture
def options(temporal, agent, tmp_path):
    agent.behaviour = Behaviour(chunks=2, pace=0.05)
    agents = {name: {"a2a": agent.url} for name in ("analyst", "airline", "hotel")}
    config = {"agents": agents, "store": {"folder": tmp_path / "store"}}
    return {"temporal": temporal, "config": config, "timeout": 120}


def report(name, found):
    counts = len(found.outcomes), len(found.unclean), len(found.missed)
    print("{}: {} runs, {} left for a person, {} missed".format(name, *counts), file=sys.stderr)
    return {point.rpartition(" + ")[2].split(" ", 2)[-1] for point in found.outcomes}


async def test_research_leaves_a_report_or_nothing(options, agent, tmp_path):
    folder = tmp_path / "research"

    def check(outcome):
        assert not agent.working
        documents = list(folder.glob("*"))
        assert len(documents) == (outcome.state == "completed")
        for document in documents:
            assert "## globex" in document.read_text()
            document.unlink()

    brief = Brief(competitors=["acme", "globex"], folder=folder)
    found = await explore(research, brief, check=check, **options)
    assert report("research", found) == {
        *("undisturbed", "step open_document", "send acme", "send globex", "step write_report"),
        "undo open_document",
    }
    assert found.unclean == found.missed == []


async def test_a_trip_is_paid_for_or_leaves_the_bank_at_zero(options, agent, bank):
    def reset():
        for book in (bank.amounts, bank.states, bank.letters, agent.by_id):
            book.clear()

    def check(outcome):
        assert not agent.working
        letters = sorted(letter["to"] for letter in bank.letters.values())
        if outcome.state == "completed":
            assert (list(bank.states.values()), letters) == (["captured"], ["a@example.com"])
        else:
            assert bank.balance == 0
            assert letters == sorted(task.message for task in agent.tasks)

    order = Order(email="a@example.com", flight="airline", stay="hotel", price=120)
    found = await explore(trip, order, check=check, reset=reset, **options)
    assert {"question approval", "undo authorize_card", "undo room"} < report("trip", found)
    assert found.missed == []
    assert found.unclean == [
        f"fail {moment} step {step}"
        for step in ("capture_card", "email_tickets")
        for moment in ("before", "during", "after")
    ]


@pytest.mark.rare
async def test_a_code_race_leaves_no_worktree_no_process_and_every_patch(options, tmp_path):
    repo = new_repo(tmp_path / "calc")
    coders = {
        name: SimulatedACPAgent(tmp_path / f"{name}.log", "say:On it.", f"write:{file}=done")
        for name, file in {"coder": "right", "rival": "wrong"}.items()
    }
    options["config"]["agents"] = {
        name: {"acp": coder.command, "permissions": "allow"} for name, coder in coders.items()
    }
    races, earlier = repo.with_name("calc-races"), count()

    def check(outcome):
        assert len(git(repo, "worktree", "list").splitlines()) == 1
        assert not list(races.glob("*/tree"))
        assert not any(coder.alive() for coder in coders.values())
        for base in races.glob("*/base"):
            assert base.with_name("changes.patch").exists()
        if outcome.state == "completed":
            assert outcome.result["winner"] == "coder"
        if races.exists():
            races.rename(tmp_path / f"earlier-{next(earlier)}")

    challenge = Challenge(repo=str(repo), task="Write it.", test=["test", "-f", "right"])
    found = await explore(code_race, challenge, check=check, **options)
    wanted = {"send coder/agent", "step coder/run_tests", "undo rival/track_changes"}
    assert wanted < report("code_race", found)
    assert found.unclean == []


async def test_a_supervisor_books_all_of_a_trip_or_none_of_it(options, agent, bank, monkeypatch):
    calls = [("airline", {"message": "airline"}), ("reserve_car", {"what": "a car", "deposit": 50})]

    def reset():
        for book in (bank.amounts, bank.states, bank.letters, agent.by_id):
            book.clear()

    def check(outcome):
        assert not agent.working and not model.working
        released = [letter["to"] for letter in bank.letters.values()]
        if outcome.state == "completed":
            assert outcome.result == "Booked."
        else:
            assert bank.balance == 0 and released == [task.message for task in agent.tasks]

    async with ScriptedModel([Turn(calls=calls), Turn("Booked.")]) as model:
        monkeypatch.setenv("OPENAI_BASE_URL", model.url)
        found = await explore(supervisor, "a trip", check=check, reset=reset, **options)
    assert {"step model-2", "send airline", "undo reserve_car"} < report("supervisor", found)
    assert found.unclean == []
