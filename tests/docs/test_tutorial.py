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
async def test_the_tutorial_ends_in_a_cancelled_and_undone_run(tmp_path):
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
    assert shell.returncode == 0 and blocks("text") in printed
    assert printed.index("held\n") < printed.index("released\n")
    assert "chunk 1" in next((tmp_path / "saved").rglob("*.partial.txt")).read_text()
