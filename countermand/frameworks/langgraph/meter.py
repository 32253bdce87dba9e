"""Hears every request to a chat model within one step."""

import asyncio
import re
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook
from temporalio.exceptions import ApplicationError

from countermand import UsageError, current_step
from countermand.frameworks.turns import ModelTurn, final_failure, refuse_background

_ONLY_READS = re.compile(
    r"function|custom|namespace|web_search|web_fetch|file_search|tool_search|image_generation"
    r"|code_interpreter|code_execution|computer|local_shell|apply_patch|bash|text_editor|memory"
)
"""The kinds of tool that the provider does not run, or runs only to read or in its own sandbox."""
_CUT = ("length", "max_tokens", "MAX_TOKENS", "max_output_tokens")

current: ContextVar["Meter | None"] = ContextVar("countermand.meter", default=None)
register_configure_hook(current, inheritable=True)


class Meter(BaseCallbackHandler):
    raise_error = run_inline = True

    def __init__(self, *, is_retried: bool, may_host_tools: bool) -> None:
        self.step = current_step()
        self.turns: dict[UUID, ModelTurn] = {}
        """Those that have not ended."""
        self.is_retried, self._may_host_tools = is_retried, may_host_tools
        self.was_cut = self.is_stopped = False

    def on_chat_model_start(self, serialized: Any, messages: Any, **about: Any) -> None:
        self.checkpoint()
        settings = about.get("invocation_params") or {}
        refuse_background(settings, settings.get("extra_body"))
        offered = [*(settings.get("tools") or ()), *(settings.get("mcp_servers") or ())]
        for tool in () if self._may_host_tools else offered:
            kind = tool.get("type") if isinstance(tool, dict) else None
            is_hosted = isinstance(kind, str) and not _ONLY_READS.match(kind)
            if is_hosted:
                raise UsageError(
                    f"the provider would run the {kind} tool itself, where no run can record or "
                    "undo it; use mcp_tools, or name this step in `effects` as read_only or "
                    "irreversible"
                )
        model = (about.get("metadata") or {}).get("ls_model_name")
        prompt = [[each.content, getattr(each, "tool_calls", None)] for each in messages[0]]
        self.turns[about["run_id"]] = ModelTurn(model, prompt)

    def on_llm_new_token(self, token: Any, **about: Any) -> None:
        if (turn := self.turns.get(about["run_id"])) and (chunk := about.get("chunk")):
            turn.write(chunk.text)
            for call in getattr(chunk.message, "tool_call_chunks", ()):
                turn.write(call.get("args") or "", None)
            # No cancel reaches a sync node's thread, and in Python 3.11 `wait_for` may swallow one.
            self.checkpoint()

    def on_llm_end(self, response: LLMResult, **about: Any) -> None:
        message: Any = getattr(response.generations[0][0], "message", None)
        if (turn := self._ended(about["run_id"])) is None or message is None:
            return
        if used := message.usage_metadata:
            cached = used.get("input_token_details", {}).get("cache_read") or 0
            turn.finish(used["input_tokens"], used["output_tokens"], cached)
        said = {**message.response_metadata}
        said |= said.get("incomplete_details") or {}
        self.was_cut = any(
            said.get(key) in _CUT for key in ("finish_reason", "stop_reason", "reason")
        )
        if self.was_cut and message.tool_calls:  # LangChain would complete their arguments.
            why = "the model's reply was cut at its limit of tokens, in a call of a tool"
            raise ApplicationError(why, non_retryable=True)

    def on_llm_error(self, error: BaseException, **about: Any) -> None:
        if turn := self._ended(about["run_id"]):
            turn.fail(error)
            self.was_cut |= type(error).__name__ == "LengthFinishReasonError"

    def _ended(self, id: UUID) -> ModelTurn | None:
        if turn := self.turns.pop(id, None):
            turn.close()
        return turn

    def checkpoint(self) -> None:
        if self.is_stopped or self.step.cancelling:
            raise asyncio.CancelledError

    # A model streams if any of its handlers has these two.

    def tap_output_aiter(self, run_id: UUID, output: Any) -> Any:
        return output

    tap_output_iter = tap_output_aiter


def limit_retries(parts: Iterable[object]) -> None:
    """OpenAI's client has tries of its own, which would multiply those of a step."""
    for model in parts:
        if isinstance(model, BaseChatModel):
            for name, hook in (("root_client", _hear), ("root_async_client", _hear_async)):
                http = getattr(getattr(model, name, None), "_client", None)
                hooks = getattr(http, "event_hooks", {}).get("response")
                if hooks is not None and hook not in hooks:
                    hooks.append(hook)


def _hear(response: Any) -> None:
    if response.is_error and (meter := current.get()):
        response.read()
        if meter.is_retried or final_failure(RuntimeError(response.text)):
            response.headers["x-should-retry"] = "false"


async def _hear_async(response: Any) -> None:
    if response.is_error and current.get():
        await response.aread()
        _hear(response)
