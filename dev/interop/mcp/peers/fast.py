"""A FastMCP server whose tools run as tasks, and which writes down what it really does."""

import asyncio
import json
import os
import sys
from datetime import timedelta

from fastmcp import FastMCP
from fastmcp.utilities.tasks import TaskConfig
from fastmcp_tasks import TasksExtension

server = FastMCP("fast")
server.add_extension(TasksExtension(url="memory://"))


def note(what, name):
    with open(sys.argv[1], "a") as log:
        print(json.dumps([what, name, os.getpid()]), file=log)


async def work(name: str, seconds: float = 600) -> str:
    note("start", name)
    try:
        await asyncio.sleep(seconds)
    except asyncio.CancelledError:
        note("stop", name)
        raise
    return "worked"


server.tool(work)
server.tool(work, name="job", task=TaskConfig(poll_interval=timedelta(seconds=0.1)))

if sys.argv[2:]:
    server.run("http", port=int(sys.argv[2]), show_banner=False, log_level="critical")
else:
    server.run(show_banner=False)
