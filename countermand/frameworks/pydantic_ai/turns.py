"""A Pydantic AI model whose turns are written to their step, and paid for, as they stream."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from pydantic_ai.exceptions import UserError
from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    ModelResponseStreamEvent,
    PartDeltaEvent,
    PartStartEvent,
)
from pydantic_ai.models import Model, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from temporalio import activity

from countermand import UsageError
from countermand.frameworks.turns import ModelTurn, refuse_background

_ARTIFACTS = {"text": "reply", "thinking": "reasoning"}
_CLIENTS_RETRIES = 2
"""What the clients of OpenAI, Anthropic and others do unless they are told otherwise."""


class Metered(WrapperModel):
    async def request(
        self, messages: list[ModelMessage], model_settings: Any, model_request_parameters: Any
    ) -> ModelResponse:
        """It streams, for only a stream has text to keep, and stops when it is closed."""
        arguments = messages, model_settings, model_request_parameters
        if not activity.in_activity():
            return await super().request(*arguments)
        if type(self.wrapped).request_stream is Model.request_stream:
            with self._turn(messages, model_settings) as turn:
                turn.write((response := await super().request(*arguments)).text or "")
                return _finished(turn, response)
        async with self.request_stream(*arguments) as stream:
            async for _ in stream:
                pass
        return stream.get()

    @asynccontextmanager
    async def request_stream(
        self, messages: list[ModelMessage], model_settings: Any, *arguments: Any, **options: Any
    ) -> AsyncIterator[StreamedResponse]:
        request = super().request_stream(messages, model_settings, *arguments, **options)
        if not activity.in_activity():
            async with request as stream:
                yield stream
            return
        with self._turn(messages, model_settings) as turn:
            async with request as stream:
                stream._event_iterator = _written_to(turn, aiter(stream))
                yield stream
            _finished(turn, stream.get())

    def _turn(self, messages: list[ModelMessage], settings: Any) -> ModelTurn:
        settings = {**(self.settings or {}), **(settings or {})}
        try:
            refuse_background(settings, settings.get("extra_body"))
        except UsageError as error:
            raise UserError(str(error)) from None  # Pydantic AI does not retry its own.
        client: Any = getattr(self.wrapped, "client", None)
        is_retried = "__model_request" in activity.info().activity_type
        if is_retried and getattr(client, "max_retries", None) == _CLIENTS_RETRIES:
            client.max_retries = 0  # It would repeat even a refusal, and each of Temporal's tries.
        return ModelTurn(self.model_name, _prompt(messages))


def _prompt(messages: list[ModelMessage]) -> list[Any]:
    """Each request keeps the instructions, but only the last's are sent, and thinking seldom is."""
    read: list[Any] = [getattr(messages[-1], "instructions", None)] if messages else []
    for message in messages:
        for part in message.parts:
            if part.part_kind != "thinking":
                read.append(getattr(part, "content", None) or getattr(part, "args", None))
    return read


async def _written_to(
    turn: ModelTurn, events: AsyncIterator[ModelResponseStreamEvent]
) -> AsyncIterator[ModelResponseStreamEvent]:
    async for event in events:
        if isinstance(event, PartStartEvent):
            text = getattr(event.part, "content", None) or getattr(event.part, "args", None)
            turn.write(text if isinstance(text, str) else "", _ARTIFACTS.get(event.part.part_kind))
        elif isinstance(event, PartDeltaEvent):
            delta = event.delta
            text = getattr(delta, "content_delta", None) or getattr(delta, "args_delta", None)
            turn.write(text if isinstance(text, str) else "", _ARTIFACTS.get(delta.part_delta_kind))
        yield event


def _finished(turn: ModelTurn, response: ModelResponse) -> ModelResponse:
    usage, usd = response.usage, None
    with suppress(LookupError, ValueError):
        usd = response.cost().total_price
    turn.finish(usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usd)
    return response
