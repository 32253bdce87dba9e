"""An MCP server on stdio, with one tool. It uses no SDK, so that it starts quickly."""

import json
import os
import socket
import sys
import threading
from contextlib import suppress
from typing import Any

MANNERS = {"brisk": "0.2", "slow": "1.5", "endless": "inf", "endless-deaf": "inf"}
_RESULTS: dict[str, dict[str, Any]] = {
    "initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "tools", "version": "1"},
    },
    "tools/list": {"tools": [{"name": "work", "inputSchema": {"type": "object"}}]},
}


def _reply(request: dict[str, Any], result: dict[str, Any]) -> None:
    with suppress(BrokenPipeError):
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)


def _work(request: dict[str, Any], label: str, manner: str) -> None:
    with socket.create_connection(("127.0.0.1", int(os.environ["WORK_LOG_PORT"]))) as log:
        log.sendall(f"{label} {MANNERS[manner]}\n".encode())
        log.recv(1_000_000, socket.MSG_WAITALL)
    _reply(request, {"content": [{"type": "text", "text": "done"}]})


if __name__ == "__main__":
    for message in map(json.loads, sys.stdin):
        if message["method"] == "tools/call":
            label, manner = message["params"]["arguments"]["order"].split()
            exits = manner != "endless-deaf"
            threading.Thread(target=_work, args=(message, label, manner), daemon=exits).start()
        elif "id" in message:
            _reply(message, _RESULTS.get(message["method"], {}))
