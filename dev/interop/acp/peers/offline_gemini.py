"""Runs Gemini CLI against a mock model: `offline_gemini.py SHELL_COMMAND GEMINI...`.

It must be started in a network namespace of its own, where it brings up loopback and nothing else.
The model first calls the shell tool with SHELL_COMMAND, and then says that it is done.
"""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from isolation import bring_up_loopback

SETTINGS = {
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
    "privacy": {"usageStatisticsEnabled": False},
    "telemetry": {"enabled": False},
    "tools": {"useRipgrep": False},
    "security": {"auth": {"selectedType": "gemini-api-key"}},
}


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        request = self.rfile.read(int(self.headers["Content-Length"]))
        if ":streamGenerateContent" not in self.path:
            self.send_error(404)
            return
        call = {"name": "run_shell_command", "args": {"command": sys.argv[1]}}
        parts = [{"text": "Starting. "}, {"functionCall": call}]
        if b'"functionResponse"' in request:
            parts = [{"text": "Done."}]
        reply = {
            "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}],
            "usageMetadata": {"promptTokenCount": 90, "candidatesTokenCount": 10},
        }
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(f"data: {json.dumps(reply)}\n\n".encode())

    def log_message(self, *_):
        pass


def main():
    bring_up_loopback()
    server = ThreadingHTTPServer(("127.0.0.1", 0), Model)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    settings = Path.home() / ".gemini/settings.json"
    settings.parent.mkdir(parents=True)
    settings.write_text(json.dumps(SETTINGS))
    offline = {
        "GEMINI_API_KEY": "mock",
        "GOOGLE_GEMINI_BASE_URL": f"http://127.0.0.1:{server.server_port}",
        "GEMINI_CLI_TRUST_WORKSPACE": "true",
        "METADATA_SERVER_DETECTION": "none",
    }
    command = [*sys.argv[2:], "--acp", "-m", "gemini-2.5-flash"]
    sys.exit(subprocess.run(command, env=os.environ | offline).returncode)


main()
