"""The simulated agent's side of the protocol. It shares no code with the client that it tests."""

import asyncio
import json
import os
import signal
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Coroutine
from contextlib import suppress
from itertools import count
from typing import Any

Json = dict[str, Any]

CANCEL_MANNERS = {
    "confirm": "stop, and report cancelled",
    "patient": "the same, once its pending requests are answered",
    "on-close": "stop only at session/close",
    "on-request": "stop only at $/cancel_request",
    "ignore": "work on",
    "finish": "report a normal finish",
    "twice": "report cancelled, and then a normal finish",
    "error": "report an error",
    "exit": "exit without a word",
}

CANCELLED = {"code": -32800, "message": "Request cancelled"}
_INFO = {"name": "simulated", "version": "1"}


class Peer:
    """One session, with one turn at a time. `work` does a turn and gives its stop reason."""

    def __init__(self, options: Namespace, work: Callable[["Peer"], Coroutine[Any, Any, str]]):
        self.version = 1
        self.session = f"session-{os.getpid()}"
        self.prompt = ""
        self.numbers = count(1)
        self.tokens: int | None = None
        """What it gives as the turn's total, with the stop reason."""
        self.takes_notices = False
        self.ended = False
        """A step has ended the turn, and the rest are performed after its end."""
        self.on_cancel: str = options.on_cancel
        self._options = options
        self._work = work
        self._turn: asyncio.Task[None] | None = None
        self._prompt: Json = {}
        self._authenticated = not (options.needs_login or options.needs_key)
        self._inserted = False
        self._replied = True
        self._asked: dict[str, asyncio.Future[Json]] = {}
        self._inbox: asyncio.Queue[bytes | None] = asyncio.Queue()

    async def serve(self) -> None:
        loop = asyncio.get_running_loop()

        def read() -> None:
            for line in sys.stdin.buffer:
                loop.call_soon_threadsafe(self._inbox.put_nowait, line)
            loop.call_soon_threadsafe(self._inbox.put_nowait, b"")

        loop.add_signal_handler(signal.SIGTERM, self._inbox.put_nowait, None)
        self.log("started", cwd=os.getcwd(), env=sorted(os.environ))
        if self._options.banner:
            self.print(self._options.banner)
        await asyncio.sleep(self._options.set_up)
        threading.Thread(target=read, daemon=True).start()
        while True:
            if line := await self._inbox.get():
                message = json.loads(line)
                self.log("received", message=message)
                self._dispatch(message)
                continue
            self.log("sigterm" if line is None else "eof")
            if self._options.finish_when_killed:
                self._halt("end_turn")
            if not self._options.stubborn:
                return

    def log(self, event: str, **facts: object) -> None:
        if self._options.log:
            entry = {"event": event, "pid": os.getpid(), "time": time.time(), **facts}
            with open(self._options.log, "ab", buffering=0) as log:
                log.write(json.dumps(entry).encode() + b"\n")

    def print(self, line: str) -> None:
        with suppress(BrokenPipeError):
            sys.stdout.buffer.write(line.encode() + b"\n")
            sys.stdout.buffer.flush()

    def send(self, **message: object) -> None:
        message = {"jsonrpc": "2.0", **message}
        self.log("sent", message=message)
        self.print(self._options.noise + json.dumps(message))

    def update(self, kind: str, /, **update: object) -> None:
        params = {"sessionId": self.session, "update": {"sessionUpdate": kind, **update}}
        self.send(method="session/update", params=params)

    def request(self, method: str, **params: object) -> tuple[str, asyncio.Future[Json]]:
        id = f"ask-{next(self.numbers)}"
        self._asked[id] = asyncio.get_running_loop().create_future()
        self.send(id=id, method=method, params={"sessionId": self.session, **params})
        return id, asyncio.shield(self._asked[id])

    def end(self, reason: str) -> None:
        """Report the end of the turn, whether or not it has been reported before."""
        counts = {"totalTokens": self.tokens, "inputTokens": self.tokens, "outputTokens": 0}
        usage = {} if self.tokens is None else {"usage": counts}
        if reason == "-32800":
            self._reply(error=CANCELLED)
        elif self.version == 1 and reason == "error":
            self._reply(error={"code": -32603, "message": "This operation was aborted"})
        elif self.version == 1:
            self._reply(result={"stopReason": reason, **usage})
        else:
            self.update("state_update", state="idle", stopReason=reason or None, **usage)
            if not self._replied:
                self._reply(result={"messageId": "prompt"})

    def _reply(self, **response: object) -> None:
        self._replied = True
        self.send(id=self._prompt["id"], **response)

    def _dispatch(self, message: Json) -> None:
        id, options = message.get("id"), self._options
        match message.get("method"):
            case None:
                if asked := self._asked.pop(str(id), None):
                    asked.set_result(message)
            case "initialize":
                session = message["params"].get("clientCapabilities", {}).get("session", {})
                self.takes_notices = "notices" in session
                self._initialize(id, message["params"]["protocolVersion"])
            case method if method == ("auth/login" if self.version == 2 else "authenticate"):
                self._authenticate(id, message["params"]["methodId"])
            case "session/new" | "session/load" | "session/resume" if not self._authenticated:
                self.send(id=id, error={"code": -32000, "message": "Authentication required"})
            case "session/new":
                self.send(id=id, result={"sessionId": self.session})
            case "session/load" | "session/resume" if options.reopen:
                self._reopen(id, message["params"]["sessionId"])
            case "session/prompt":
                self._prompt, self._replied, self._inserted = message, False, False
                self.prompt = "".join(b.get("text", "") for b in message["params"]["prompt"])
                if not (options.hold_prompt or options.insert_late):
                    self._begin()
            case "session/cancel" if options.insert_late and self._prompt and not self._inserted:
                self._begin()
            case "session/cancel":
                self._cancel()
            case "$/cancel_request" if not self._replied:
                named = message["params"]["requestId"] == self._prompt["id"]
                if named and not self._inserted:
                    self.end("-32800")
                elif named and self.on_cancel == "on-request":
                    self._halt("-32800")
            case "session/close" if self.version == 2 or not options.no_close:
                if self.on_cancel != "ignore":
                    self._halt("cancelled")
                    self.send(id=id, result={})
            case _ if "id" in message:
                self.send(id=id, error={"code": -32601, "message": "Method not found"})

    def _reopen(self, id: object, session: str) -> None:
        with open(self._options.log or os.devnull, "rb") as log:
            entries = [json.loads(line) for line in log if line.endswith(b"\n")]
        sent = [each["message"] for each in entries if each["event"] == "sent"]
        if not any(each.get("result") == {"sessionId": session} for each in sent):
            self.send(id=id, error={"code": -32002, "message": "Session not found"})
            return
        self.session, manner = session, self._options.reopen
        if manner != "load":
            self.send(id=id, result={})
        for each in sent if manner != "resume" else ():
            if each.get("method") == "session/update" and each["params"]["sessionId"] == session:
                self.print(json.dumps(each))
        if manner == "load":
            self.send(id=id, result={})

    def _initialize(self, id: object, offer: int) -> None:
        options = self._options
        older = options.refuse_newer or options.repeat_version
        self.version = options.version or (1 if older else min(offer, 2))
        meta: Json = {"_meta": {"countermand": {"durable": True}}} if options.durable else {}
        meta |= {"authMethods": self._auth_methods()}
        if options.mute:
            return
        if offer < self.version or (offer > self.version and options.refuse_newer):
            self.send(id=id, error={"code": -32602, "message": "Unsupported protocol version"})
        elif self.version == 2:
            mcp: Json = {"stdio": {}} if options.no_http_mcp else {"stdio": {}, "http": {}}
            capabilities = {"session": {"mcp": mcp}}
            result = {"protocolVersion": 2, "info": _INFO, "capabilities": capabilities}
            self.send(id=id, result=result | meta)
        else:
            offered: Json = {"sessionCapabilities": {} if options.no_close else {"close": {}}}
            offered["mcpCapabilities"] = {"http": not options.no_http_mcp}
            if options.reopen == "resume":
                offered["sessionCapabilities"]["resume"] = {}
            elif options.reopen:
                offered["loadSession"] = True
            claimed = offer if options.repeat_version else 1
            result = {"protocolVersion": claimed, "agentCapabilities": offered}
            self.send(id=id, result=result | meta)

    def _auth_methods(self) -> list[Json]:
        ids = [] if self._authenticated else ["browser"]
        ids += ["api-key"] if self._options.needs_key else []
        if self.version == 2:
            return [{"type": "agent", "methodId": id, "name": id} for id in ids]
        return [{"id": id, "name": id} for id in ids]

    def _authenticate(self, id: object, method: str) -> None:
        variable = self._options.needs_key
        if method == "api-key" and variable and variable in os.environ:
            self._authenticated = True
            self.send(id=id, result={})
        elif method != "browser":
            why = f"{variable} is not set" if method == "api-key" else "Unknown method"
            self.send(id=id, error={"code": -32602, "message": why})

    def _begin(self) -> None:
        self._inserted, self.ended = True, False
        if self.version == 2:
            if self._options.warm_up:
                self.update("state_update", state="running")
                self.update("state_update", state="idle", stopReason="end_turn")
            if not self._options.reply_last:
                self._reply(result={"messageId": "prompt"})
            if not self._options.no_echo:
                blocks = self._prompt["params"]["prompt"]
                self.update("user_message", messageId="prompt", content=blocks)
            self.update("state_update", state="running")
        self._turn = asyncio.create_task(self._run())

    async def _run(self) -> None:
        try:
            reason = await self._work(self)
        except Exception as error:
            print(f"a step failed: {error!r}", file=sys.stderr, flush=True)
            os._exit(70)
        self._turn = None
        if not self.ended:
            self.end(reason)

    def _cancel(self) -> None:
        match self.on_cancel:
            case _ if self._turn is None:
                pass
            case "confirm":
                self._halt("cancelled")
            case "patient":
                self._turn.cancel()
                answers = asyncio.gather(*self._asked.values())
                answers.add_done_callback(lambda _: self._halt("cancelled"))
            case "finish":
                self._halt("end_turn")
            case "twice":
                self._halt("cancelled")
                self.end("end_turn")
            case "error":
                self._halt("error")
            case "exit":
                os._exit(0)

    def _halt(self, reason: str) -> None:
        if self._turn:
            self._turn.cancel()
            self._turn = None
            if not self.ended:
                self.end(reason)
