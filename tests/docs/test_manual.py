"""What a new user meets in following the manual: its samples, and the first mistakes."""

import asyncio
import re

import pytest

from countermand import Saga, delegation
from tests.support.fleet import ROOT

pytestmark = pytest.mark.heavy

SERVED = "tests.support.served"
PURCHASE = f"{SERVED}:purchase"


@delegation
async def idle(saga: Saga) -> None:
    pass


@pytest.mark.parametrize(
    "command",
    [
        ("dev", SERVED, "--temporal-port", 0, "--ui-port", 0, "--port", 0, "--data"),
        ("run", PURCHASE, "--input", '["a"]', "--out"),
    ],
    ids=["dev", "run"],
)
async def test_a_file_given_for_a_folder_is_refused_before_any_work(fleet, agent, bank, command):
    done = await fleet.cli(*command, fleet.config_file)
    assert done.code == 2 and not agent.tasks
    assert done.err == (
        f"error: {command[-1]}: cannot use {fleet.config_file} as a folder: it is a file\n"
    )


async def test_a_forgotten_input_is_named(fleet):
    await fleet.serve(SERVED)
    *forgotten, wrong = await asyncio.gather(
        fleet.cli("run", PURCHASE),
        fleet.cli("start", "purchase"),
        fleet.cli("start", "purchase", "--input", "7"),
    )
    assert all(done.code == 2 and "no --input was given" in done.err for done in forgotten)
    assert wrong.code == 2 and "no --input" not in wrong.err


async def test_start_names_the_option_that_has_a_bad_duration(fleet):
    done = await fleet.cli("start", "purchase", "--deadline", "soon")
    assert done.code == 2 and done.err.startswith("error: --deadline: 'soon' is not a duration")


async def test_a_folder_with_none_of_the_usual_modules_is_warned_of(fleet, tmp_path):
    bare, named = await asyncio.gather(
        fleet.cli("replay", cwd=tmp_path), fleet.cli("replay", SERVED, cwd=tmp_path)
    )
    assert bare.code == named.code == 0
    assert "no MODULE was named" in bare.err and "warning" not in named.err


async def test_a_dry_run_of_a_cancel_before_the_start_takes_no_id(fleet):
    dry = await fleet.cli("cancel", fleet.queue, "--before-start", "--dry-run", "--json")
    assert (dry.code, dry.json["answer"]) == (0, "accepted")
    unknown = await fleet.cli("cancel", fleet.queue, "--dry-run")
    assert unknown.code == 1 and "there is no run" in unknown.err


async def test_a_run_with_no_artifacts_says_so(fleet, tmp_path):
    run = await fleet.start(idle)
    await run.outcome()
    *texts, as_json = await asyncio.gather(
        fleet.cli("artifacts", run.id),
        fleet.cli("artifacts", run.id, "--out", tmp_path / "out"),
        fleet.cli("artifacts", run.id, "--json"),
    )
    assert all((done.code, done.out) == (0, "") and "no artifacts" in done.err for done in texts)
    assert as_json.json == []


async def test_the_test_on_the_testing_page_passes(temporal, tmp_path):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/guides/testing.md").read_text(), re.DOTALL
    )
    [block] = [block for block in blocks if "temporal_server" in block]
    exec(block, names := {})
    await names["test_a_cancel_stops_the_analysts"](temporal, tmp_path)
