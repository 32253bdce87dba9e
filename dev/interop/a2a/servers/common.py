"""What the Python servers share. Each runs in its own environment, without Countermand.

A message is `NAME UNITS [WORD...]`. The agent does that many units of work, and writes the line
`NAME N CONTEXT` to the file `$WORK_LOG` for each before it sends the chunk "unit N\n".
"""

import asyncio
import os
import socket

import uvicorn

PACE = 0.05


def job(text):
    name, units, *words = text.split()
    return name, int(units), words


async def work(name, unit, context):
    await asyncio.sleep(PACE)
    with open(os.environ["WORK_LOG"], "a") as log:
        log.write(f"{name} {unit} {context}\n")
    return f"unit {unit}\n"


def listen():
    """A socket on a free port of loopback, and its URL, which is written to `$URL_FILE`."""
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.bind(("127.0.0.1", 0))
    listener.listen(128)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    with open(os.environ["URL_FILE"], "w") as file:
        file.write(url + "\n")
    return listener, url


def serve(make_app):
    listener, url = listen()
    uvicorn.Server(uvicorn.Config(make_app(url), log_level="warning")).run([listener])
