"""A turn as each of OpenAI's two APIs writes it, whole or as a stream."""

from typing import Any, Protocol

from countermand.testing.model.turn import PROMPT_TOKENS, Turn

Json = dict[str, Any]


class Dialect(Protocol):
    def opening(self) -> list[Json]: ...
    def word(self, text: str) -> Json: ...
    def closing(self) -> list[Json]: ...
    def whole(self) -> Json: ...


class ChatCompletions:
    def __init__(self, turn: Turn, number: int, model: str) -> None:
        self._turn = turn
        self._head = {"id": f"chatcmpl-{number}", "created": 1_700_000_000, "model": model}
        self._calls = [
            {"index": n, "id": id, "type": "function", "function": {"name": t, "arguments": a}}
            for n, (id, t, a) in enumerate(turn.numbered_calls(number))
        ]
        self._reason = "length" if turn.cut else "tool_calls" if turn.calls else "stop"
        self._usage = {
            "prompt_tokens": PROMPT_TOKENS,
            "completion_tokens": turn.tokens,
            "total_tokens": PROMPT_TOKENS + turn.tokens,
        }

    def _chunk(self, delta: Json, reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice]}

    def opening(self) -> list[Json]:
        return [self._chunk({"role": "assistant"})]

    def word(self, text: str) -> Json:
        return self._chunk({"content": text})

    def closing(self) -> list[Json]:
        calls = [self._chunk({"tool_calls": [call]}) for call in self._calls]
        usage = self._chunk({}) | {"choices": [], "usage": self._usage}
        return [*calls, self._chunk({}, self._reason), usage]

    def whole(self) -> Json:
        message: Json = {"role": "assistant", "content": self._turn.text or None}
        message |= {"tool_calls": self._calls} if self._calls else {}
        choices = [{"index": 0, "message": message, "finish_reason": self._reason}]
        return {**self._head, "object": "chat.completion", "choices": choices, "usage": self._usage}


class Responses:
    def __init__(self, turn: Turn, number: int, model: str) -> None:
        self._turn, self._number, self._model = turn, number, model
        self._part = {"type": "output_text", "text": turn.text, "annotations": [], "logprobs": []}
        self._at = {"item_id": f"msg_{number}", "output_index": 0, "content_index": 0}
        done = {"status": "completed"}
        message = {"type": "message", "id": f"msg_{number}", "role": "assistant", **done}
        self._output: list[Json] = [message | {"content": [self._part]}] if turn.text else []
        self._output += [
            {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": t, "arguments": a}
            | done
            for id, t, a in turn.numbered_calls(number)
        ]
        self._output += turn.items
        self._status = "incomplete" if turn.cut else "completed"
        self._count = 0

    def _event(self, kind: str, **fields: Any) -> Json:
        self._count += 1
        return {"type": f"response.{kind}", "sequence_number": self._count, **fields}

    def opening(self) -> list[Json]:
        begun: Json = self.whole() | {"status": "in_progress", "output": [], "usage": None}
        events = [self._event("created", response=begun)]
        if self._turn.text:
            item = self._output[0] | {"status": "in_progress", "content": []}
            events.append(self._event("output_item.added", output_index=0, item=item))
            part = self._part | {"text": ""}
            events.append(self._event("content_part.added", part=part, **self._at))
        return events

    def word(self, text: str) -> Json:
        return self._event("output_text.delta", delta=text, logprobs=[], **self._at)

    def closing(self) -> list[Json]:
        events = []
        for index, item in enumerate(self._output):
            if item["type"] == "function_call":
                events.append(self._event("output_item.added", output_index=index, item=item))
            events.append(self._event("output_item.done", output_index=index, item=item))
        return [*events, self._event(self._status, response=self.whole())]

    def whole(self) -> Json:
        return {
            "id": f"resp_{self._number}",
            "object": "response",
            "created_at": 1_700_000_000,
            "model": self._model,
            "status": self._status,
            "incomplete_details": {"reason": "max_output_tokens"} if self._turn.cut else None,
            "output": self._output,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": PROMPT_TOKENS,
                "output_tokens": self._turn.tokens,
                "total_tokens": PROMPT_TOKENS + self._turn.tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 0},
            },
        }
