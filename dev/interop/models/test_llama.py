"""A cancel ends a real model's generation, by the log of llama.cpp's own server."""

import asyncio
import re
import signal
import sys
from importlib import import_module

import pytest

from tests.support.fleet import ROOT, shown

pytestmark = [pytest.mark.rare, pytest.mark.timeout(900)]

WISH = "Tell a long story about a lighthouse."


def reply_of(outcome):
    return next((each for each in outcome.artifacts if each.name == "reply"), None)


def has_begun(outcome):
    return (reply := reply_of(outcome)) is not None and len(reply.text) > 40


async def was_cut_short(model):
    ended = (await model.ended())[-1]
    print(f"the server stopped at {ended.tokens} tokens, with the prompt")
    return ended.was_cancelled and ended.written is None and ended.tokens < model.limit / 2


@pytest.mark.parametrize("loop", ["a_step", "pydantic_ai", "openai_agents", "langgraph"])
async def test_a_cancel_ends_generation_and_keeps_the_reply_so_far(fleet, model, loop):
    teller = import_module(f"dev.interop.models.tellers.with_{loop}")
    await fleet.serve(teller)
    whole = await (await fleet.start(teller.tell, WISH)).outcome()
    [control] = await model.ended()
    assert (whole.error, control.written, control.was_cancelled) == (None, model.limit, False)

    model.forget()
    run = await fleet.start(teller.tell, WISH)
    seen = reply_of(await shown(run, has_begun)).text
    await run.cancel()
    outcome = await run.outcome()
    assert await was_cut_short(model) and len(await model.ended()) == 1
    assert (outcome.state, outcome.clean) == ("canceled", True)
    kept = reply_of(outcome)
    assert not kept.complete and kept.text.startswith(seen) and len(kept.text) < len(whole.result)
    print(f"the control had {control.tokens}; kept: {kept.text!r}")


async def test_ctrl_c_stops_the_readmes_first_example(fleet, model, tmp_path):
    readme = (ROOT / "README.md").read_text()
    (tmp_path / "trip.py").write_text(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1])
    arguments = ("run", "trip:plan", "--input", '"A car in Lisbon"')
    process = await fleet.process(*arguments, cwd=tmp_path, stderr=asyncio.subprocess.PIPE)
    said = b""
    while b"+ reply" not in said:
        more = await process.stderr.read(4096)
        assert more, said.decode()
        said += more
    process.send_signal(signal.SIGINT)
    out = (await process.communicate())[0].decode()
    assert "canceled  clean" in out and "model/reply  partial" in out, out
    assert await was_cut_short(model)


async def test_the_demo_cancels_a_model_that_calls_no_tool(model):
    demo = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "dev.demos.supervisor", "--model", "smollm2"),
        cwd=ROOT,
        stdout=asyncio.subprocess.PIPE,
    )
    out = (await demo.communicate())[0].decode()
    assert demo.returncode == 0 and "canceled  clean" in out and "called no tool" in out, out
    assert await was_cut_short(model)
