"""Runs Claude's ACP adapter against a scripted model: `offline_claude.py finish|hold ADAPTER`.

It must be started in a network namespace of its own. The model says "The answer is 42." and then
finishes or holds.
"""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from isolation import bring_up_loopback

WORDS = ["The ", "answer ", "is ", "42."]
QUIET = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_TELEMETRY": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "DISABLE_AUTOUPDATER": "1",
}


class Model(BaseHTTPRequestHandler):
    """Anthropic's Messages API, streamed."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if urlsplit(self.path).path != "/v1/messages" or not request.get("stream"):
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        message = {"id": "msg_1", "type": "message", "role": "assistant", "content": []}
        message |= {"model": request["model"], "usage": {"input_tokens": 100, "output_tokens": 0}}
        self.event("message_start", message=message)
        self.event("content_block_start", index=0, content_block={"type": "text", "text": ""})
        for word in WORDS:
            self.event("content_block_delta", index=0, delta={"type": "text_delta", "text": word})
        if sys.argv[1] == "hold":
            threading.Event().wait()
        self.event("content_block_stop", index=0)
        usage = {"output_tokens": len(WORDS)}
        self.event("message_delta", delta={"stop_reason": "end_turn"}, usage=usage)
        self.event("message_stop")

    def event(self, kind, **fields):
        data = json.dumps({"type": kind, **fields})
        self.wfile.write(f"event: {kind}\ndata: {data}\n\n".encode())

    def log_message(self, *_):
        pass


def main():
    bring_up_loopback()
    server = ThreadingHTTPServer(("127.0.0.1", 0), Model)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    offline = QUIET | {"ANTHROPIC_BASE_URL": f"http://127.0.0.1:{server.server_port}"}
    sys.exit(subprocess.run(sys.argv[2:], env=os.environ | offline).returncode)


main()
