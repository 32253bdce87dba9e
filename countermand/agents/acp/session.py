"""The client's side of one session with one prompt, in either version of the protocol.

It does no I/O and never waits: messages come in through `wire`, and `ending` says how the agent
itself said that the turn ended.

A context that begins with `acp-session:` is reopened, by `session/resume` or `session/load`. What
the agent replays is not output, and the cost that it gives before the prompt is deducted.
"""

from collections.abc import Callable, Mapping
from importlib.metadata import version as installed_version

from countermand.agents.acp.auth import AuthMethods, wants_auth
from countermand.agents.acp.content import OPTIONAL_BLOCKS, to_block
from countermand.agents.acp.output import Output
from countermand.agents.acp.questions import Permission, Questions
from countermand.agents.acp.wire import (
    CANCEL_REQUEST,
    CANCELLED,
    METHOD_NOT_FOUND,
    PendingRequest,
    Wire,
)
from countermand.agents.runtime.forms import Form
from countermand.agents.runtime.json_values import Json, fields, string
from countermand.agents.secrets.scrubber import Scrubber
from countermand.model.calls import Report
from countermand.model.errors import UsageError, clip
from countermand.model.values import Part, Reason

IMPLEMENTATION = {"name": "countermand", "version": installed_version("countermand")}


class Session:
    def __init__(
        self,
        write: Callable[[bytes], None],
        report: Callable[[Report], None],
        policy: str,
        scrub: Scrubber,
    ) -> None:
        self.wire = Wire(write, self._on_message, scrub)
        self.output = Output(report, scrub)
        self.questions = Questions(policy, self.wire, report)
        self.version = 0
        self.id = ""
        self.updates = 0
        """How many have come, of any kind."""
        self.ending: Report | None = None
        """The first end that the agent reported. Later ones change nothing."""
        self.early_idle: Json | None = None
        """An end reported before the prompt was inserted, which may be that of other work."""
        self.inserted = False
        """The prompt is known to be in the conversation (version 2)."""
        self.durable = False
        """The agent is a Countermand, whose work goes on in Temporal if its process dies."""
        self.auth = AuthMethods()
        self.mcp_transports: list[str] = []
        self._policy = policy
        self._accepted: list[str] = []
        self._closable = False
        self._reopen_by: str | None = None
        self._is_reopened = False
        self._prompt: PendingRequest | None = None
        self._running = False
        self._cancel: Json | None = None
        self._withdrawn = False

    @property
    def prompted(self) -> bool:
        return self._prompt is not None

    def initialize(self, offer: int) -> PendingRequest:
        capabilities: Json = {"elicitation": {"form": {}}} if self._policy == "ask" else {}
        # An agent of version 1 otherwise puts its warnings into its answer.
        notices: Json = {"session": {"notices": {}}}
        # An offer of 2 is also a valid request of version 1, which an older agent answers with 1.
        params = {"clientInfo": IMPLEMENTATION, "clientCapabilities": capabilities | notices}
        if offer == 2:
            params |= {"info": IMPLEMENTATION, "capabilities": capabilities}
        return self.wire.request("initialize", {"protocolVersion": offer, **params})

    def agree(self, result: Json) -> None:
        """Take the reply to `initialize`. Raises UsageError if no version is shared."""
        if result.get("protocolVersion") not in (1, 2):
            raise UsageError(
                f"it speaks version {clip(str(result.get('protocolVersion')), 20)} of the "
                "protocol, and Countermand speaks 1 and 2"
            )
        self.durable = _ours(result.get("_meta")).get("durable") is True
        # Agents of version 1 are known to repeat whatever number they were offered.
        self.version = 2 if result["protocolVersion"] == 2 and "info" in result else 1
        self.auth = AuthMethods.read(result)
        if self.version == 2:
            offered = fields(fields(result.get("capabilities")).get("session"))
            blocks, mcp = offered.get("prompt"), offered.get("mcp")
            self._closable, self._reopen_by = True, "session/resume"
        else:
            offered = fields(result.get("agentCapabilities"))
            blocks = offered.get("promptCapabilities")
            mcp = fields(offered.get("mcpCapabilities")) | {"stdio": True}
            self._closable = fields(offered.get("sessionCapabilities")).get("close") is not None
            if fields(offered.get("sessionCapabilities")).get("resume") is not None:
                self._reopen_by = "session/resume"
            elif offered.get("loadSession") is True:
                self._reopen_by = "session/load"
        self._accepted = _supported(blocks, OPTIONAL_BLOCKS)
        self.mcp_transports = _supported(mcp, ("stdio", "http"))

    def authenticate(self, method: str) -> PendingRequest:
        name = "auth/login" if self.version == 2 else "authenticate"
        return self.wire.request(name, {"methodId": method})

    def open(self, cwd: str, mcp_servers: list[Json]) -> PendingRequest:
        def opened(exchange: PendingRequest) -> None:
            self.id = string(fields(exchange.result).get("sessionId"))

        return self.wire.request("session/new", {"cwd": cwd, "mcpServers": mcp_servers}, opened)

    def reopen(self, id: str, cwd: str, mcp_servers: list[Json]) -> PendingRequest | None:
        """None if the agent offers no way to go on with an earlier session."""

        def replied(exchange: PendingRequest) -> None:
            if exchange.error is not None:
                self.id, self._is_reopened = "", False
                self.output.forget_history()

        if self._reopen_by is None:
            return None
        self.id, self._is_reopened = id, True
        params = {"sessionId": id, "cwd": cwd, "mcpServers": mcp_servers}
        return self.wire.request(self._reopen_by, params, replied)

    def prompt(self, parts: list[Part], trace: Mapping[str, str]) -> None:
        """Raises UsageError, and sends nothing, if the agent cannot take these parts."""
        blocks = [to_block(part, self._accepted) for part in parts or [Part(text="")]]
        params = {"sessionId": self.id, "prompt": blocks, **_meta(trace)}
        self._prompt = self.wire.request("session/prompt", params, self._on_reply)

    def cancel(self, reason: Reason | None, trace: Mapping[str, str]) -> None:
        meta: Json = dict(trace)
        if reason:
            # One key, because an SDK merges the keys of `_meta` into its handler's arguments.
            meta["countermand"] = {"reason": reason.model_dump(include={"code", "by", "note"})}
        self._cancel = {"sessionId": self.id, **_meta(meta)}
        self.wire.notify("session/cancel", self._cancel)
        self.questions.close()
        if self.version == 2:
            self.withdraw_prompt()

    def withdraw_prompt(self) -> None:
        """Cancel the prompt as a request, if it is still one."""
        if self._prompt and not (self._prompt.done or self.inserted or self._withdrawn):
            self._withdrawn = True
            self.wire.notify(CANCEL_REQUEST, {"requestId": self._prompt.id})

    def close(self) -> PendingRequest | None:
        self.questions.close()
        if not self._closable:
            return None
        return self.wire.request("session/close", self._cancel or {"sessionId": self.id})

    def take_early_idle(self) -> None:
        if self.early_idle:
            self._stopped(self.early_idle)

    def _on_message(self, message: Json) -> None:
        method, params = message["method"], fields(message.get("params"))
        if "id" not in message:
            if method == CANCEL_REQUEST and "requestId" in params:
                self.questions.withdraw(params["requestId"])
            elif method == "session/update" and self.id and params.get("sessionId") == self.id:
                self._on_update(fields(params.get("update")))
        elif method == "session/request_permission":
            call = fields(params.get("toolCall") or fields(params.get("subject")).get("toolCall"))
            tool = self.output.tool_call(call) if call else {}
            self.questions.ask(message["id"], Permission.read(params, tool))
        elif method == "elicitation/create" and params.get("mode") == "form":
            form = Form(string(params.get("message")), fields(params.get("requestedSchema")))
            self.questions.ask(message["id"], form)
        elif method == "elicitation/create":
            self.wire.reply(message["id"], {"action": "cancel" if self._cancel else "decline"})
        else:
            self.wire.refuse(message["id"], METHOD_NOT_FOUND, "Method not found")

    def _on_update(self, update: Json) -> None:
        kind = update.get("sessionUpdate")
        self.updates += 1
        if self._is_reopened and not self.prompted:
            self.output.take_history(update)
            return
        self.output.take(update)
        if self.version == 1 or not self.prompted:
            return
        if kind in ("user_message", "user_message_chunk"):
            self.early_idle = None
            self._on_inserted()
        elif kind == "state_update" and update.get("state") in ("running", "requires_action"):
            self._running, self.early_idle = True, None
        elif kind == "state_update" and update.get("state") == "idle":
            # With no stop reason and no work before it, an idle update is only a snapshot.
            ends_work, self._running = self._running or update.get("stopReason"), False
            confirms = self._cancel and update.get("stopReason") == "cancelled"
            if confirms or (ends_work and self.inserted):
                self._stopped(update)
            elif ends_work:
                self.early_idle = self.early_idle or update

    def _on_reply(self, reply: PendingRequest) -> None:
        if reply.error is None and self.version == 1:
            self._stopped(fields(reply.result))
        elif reply.error is None:
            self._on_inserted()
        elif reply.error.get("code") == CANCELLED:
            self._cancelled(reply.complaint)
        else:
            unclean = _left_behind(reply.error.get("data"))
            advice = f"; {self.auth.advice}" if wants_auth(reply.error) else ""
            detail = f"the prompt failed: {reply.complaint}{advice}"
            self._end(Report(state="failed", detail=detail, unclean=unclean))

    def _on_inserted(self) -> None:
        if self._cancel and not self.inserted and not self.ending:
            # The cancel may have found nothing to cancel, and one too many is harmless.
            self.wire.notify("session/cancel", self._cancel)
        self.inserted = True

    def _stopped(self, ending: Json) -> None:
        self.output.take_total(ending)
        reason, unclean = ending.get("stopReason"), _left_behind(ending.get("_meta"))
        if reason is None and self.version == 2:
            reason = "cancelled" if self._cancel else "end_turn"
        if reason == "end_turn":
            self._end(Report(state="completed", unclean=unclean))
        elif reason == "cancelled":
            self._cancelled("stop reason cancelled", unclean)
        else:
            why = string((error := fields(ending.get("error"))).get("message"))
            detail = f"the agent stopped with the reason {reason or 'missing'}"
            detail = clip(f"{detail}: {why}" if why else detail)
            detail += f"; {self.auth.advice}" if wants_auth(error) else ""
            self._end(Report(state="failed", detail=detail, unclean=unclean))

    def _cancelled(self, how: str, unclean: str | None = None) -> None:
        detail = None if self._cancel else f"the agent cancelled its own work: {how}"
        self._end(Report(state="canceled", detail=detail, unclean=unclean))

    def _end(self, ending: Report) -> None:
        self.ending = self.ending or ending
        self.questions.close()


def _supported(capabilities: object, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if fields(capabilities).get(name) not in (None, False)]


def _meta(meta: Mapping[str, object]) -> Json:
    return {"_meta": dict(meta)} if meta else {}


def _ours(meta: object) -> Json:
    return fields(fields(meta).get("countermand"))


def _left_behind(meta: object) -> str | None:
    """What an agent that is a Countermand says of a run that did not end clean."""
    run = _ours(meta)
    if run.get("clean", True) is True:
        return None
    return f"its own run {clip(string(run.get('id')), 200)} is not clean"
