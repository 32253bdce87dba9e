import asyncio
import os

import psutil

from countermand.agents.processes.tree import ProcessTree
from tests.support.fleet import eventually


async def test_a_second_end_that_comes_after_the_reaper_has_left_loses_no_proof(tmp_path):
    output = []
    tree = ProcessTree(output.append, output.append)
    await tree.start(["/bin/sh", "-c", "echo up; sleep 600"], dict(os.environ), "/", tmp_path)
    await eventually(lambda: output)
    reaper = psutil.Process(tree._reaper.pid)

    async def end_late():
        while reaper.status() != psutil.STATUS_ZOMBIE:
            pass  # The loop is busy, so the reaper's last word waits unread.
        return await tree.end(0.5)

    assert await asyncio.gather(tree.end(), end_late()) == [True, True]
    tree.close()
