"""An MCP server on stdio with one tool. It writes each method that it is sent to the file $LOG."""

import json
import os
import sys

TOOL = {"name": "tell_time", "description": "Tells the time.", "inputSchema": {"type": "object"}}

for message in map(json.loads, sys.stdin):
    with open(os.environ["LOG"], "a") as log:
        print(message["method"], file=log)
    if message["method"] == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "clock", "version": "1"}}
        reply = {"result": {"protocolVersion": message["params"]["protocolVersion"], **about}}
    elif message["method"] == "tools/list":
        reply = {"result": {"tools": [TOOL]}}
    else:
        reply = {"error": {"code": -32601, "message": "Method not found"}}
    if "id" in message:
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)
