import asyncio
import json
import sys

import pytest

from tests.gateway.harness import message, result


@pytest.mark.heavy
@pytest.mark.rare
async def test_dev_serves_fanout_over_a2a_once_the_config_says_so(site, fleet, agent, tmp_path):
    site.config["fanout"] = "yes"
    ports = ("--port", 0, "--temporal-port", 0, "--ui-port", 0)
    process = await fleet.process("dev", "--json", *ports, cwd=tmp_path)
    try:
        up = json.loads(await process.stdout.readline())
        assert "gateway" in up, up
        fanout = site.caller("fanout", url=up["gateway"])
        calls = [{"agent": "agent", "message": "hi"}, {"agent": "stranger", "message": "hi"}]
        error = await fanout.refused("SendMessage", message=message({"calls": calls}))
        assert str(error).startswith("calls.1.agent: there is no agent called 'stranger'")
        task = await fanout.send({"calls": calls[:1]})
        assert result(task)["agent"]["text"] == "chunk 1\nchunk 2\nchunk 3\n"
        assert len(agent.tasks) == 1
    finally:
        process.terminate()
        code = await process.wait()
    assert code == 0


WITHOUT_THE_EXTRA = """
import sys
sys.modules.update(dict.fromkeys(["a2a", "jwt", "cryptography", "starlette", "uvicorn"]))
import countermand.worker.plugin
from countermand.cli import main
main()
"""


async def test_without_the_extra_a_worker_imports_and_the_gateway_says_what_to_install():
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", WITHOUT_THE_EXTRA, "gateway", stderr=asyncio.subprocess.PIPE
    )
    _, err = await process.communicate()
    assert (process.returncode, err.count(b"\n")) == (2, 1)
    assert b"countermand[gateway]" in err
