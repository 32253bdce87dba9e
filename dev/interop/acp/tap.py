"""Records both directions of a conversation, and checks one of them against the npm schemas."""

import json
from pathlib import Path

from jsonschema import Draft202012Validator


class Tap:
    def __init__(self, folder: Path, sdk: Path):
        self._files = {"client": folder / "client.jsonl", "agent": folder / "agent.jsonl"}
        self._schemas = sdk / "node_modules/@agentclientprotocol/sdk/schema"

    def around(self, command):
        script = 'said=$1 heard=$2; shift 2; tee -a "$said" | "$@" | tee -a "$heard"'
        return ["/bin/sh", "-c", script, "tap", *map(str, self._files.values()), *command]

    def said_by(self, side):
        lines = self._files[side].read_bytes().split(b"\n")[:-1]
        return [json.loads(line) for line in lines]

    def validate(self, side, version):
        """Check each message from `side` against the definition for its own method."""
        schema = json.loads((self._schemas / f"v{version}/schema.json").read_text())
        definitions = {
            (rule["x-method"], name.endswith("Response")): name
            for name, rule in schema["$defs"].items()
            if "x-method" in rule
        }
        other = self.said_by("agent" if side == "client" else "client")
        asked = {m["id"]: m["method"] for m in other if "id" in m and "method" in m}
        assert self.said_by(side)
        for message in self.said_by(side):
            if "method" in message:
                name, value = definitions[message["method"], False], message["params"]
            elif "result" in message:
                name, value = definitions[asked[message["id"]], True], message["result"]
            else:
                name, value = "Error", message["error"]
            assert message["jsonrpc"] == "2.0"
            rule = {"$defs": schema["$defs"], "$ref": f"#/$defs/{name}"}
            Draft202012Validator(rule).validate(value)
