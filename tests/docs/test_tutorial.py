"""Follows the tutorial in an empty folder, changing nothing but its ports."""

import asyncio
import contextlib
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from countermand.ops.local_server import free_port
from tests.support.fleet import ROOT


@pytest.mark.heavy
async def test_the_tutorial_stops_keeps_resumes_and_undoes(tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text().replace("9001", str(free_port()))
    port = free_port()
    page = page.replace("dev outings", f"dev outings --temporal-port {port} --ui-port 0 --port 0")

    def blocks(language):
        return "".join(re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL))

    (tmp_path / "outings.py").write_text(blocks("python"))
    (tmp_path / "countermand.yaml").write_text(blocks("yaml"))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    shell = await asyncio.create_subprocess_exec(
        *("bash", "-ec", blocks("sh")),
        cwd=tmp_path,
        env=os.environ | {"PATH": path, "TEMPORAL_ADDRESS": f"127.0.0.1:{port}"},
        stdout=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    try:
        printed = (await shell.communicate())[0].decode()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    assert shell.returncode == 0
    assert all(shown in printed for shown in re.findall(r"```text\n(.*?)```", page, re.DOTALL))
    seats = re.findall(r"^\w+ (?:held|released)$", printed, re.MULTILINE)
    assert seats[:2] == ["14C held", "14C released"]
    assert sorted(seats[2:4]) == ["14C released", "15D held"]
    assert sorted(seats[4:]) == ["14C released", "15D released"]
    assert "chunk 1" in next((tmp_path / "saved").rglob("*.partial.txt")).read_text()
