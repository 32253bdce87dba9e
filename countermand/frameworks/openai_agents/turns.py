"""An OpenAI Agents model whose turns are written to their step, and paid for, as they stream."""

import asyncio
import contextlib
from typing import Any

from agents import (
    Model,
    ModelBehaviorError,
    ModelProvider,
    ModelResponse,
    ModelSettings,
    OpenAIProvider,
    Usage,
    usage,
)
from openai import AsyncOpenAI
from temporalio.exceptions import ApplicationError

from countermand.frameworks.turns import ModelTurn, final_failure, refuse_background

_ARTIFACTS = {"output_text": "reply", "reasoning_summary_text": "reasoning"}
_ARGUMENTS = ("system_instructions", "input", "model_settings", "tools", "output_schema")


class MeteredProvider(ModelProvider):
    def __init__(self, provider: ModelProvider | None, is_retried: bool = True) -> None:
        self._provider, self._is_retried = provider, is_retried

    def get_model(self, model_name: str | None) -> Model:
        # Not made until now, so that a replay or the gateway needs no key. Temporal retries.
        self._provider = self._provider or OpenAIProvider(openai_client=AsyncOpenAI(max_retries=0))
        return Metered(self._provider.get_model(model_name), self._is_retried, model_name)


class Metered(Model):
    """With `is_retried`, a turn is an activity, and says when another try would be in vain."""

    def __init__(self, model: Model, is_retried: bool, name: str | None = None) -> None:
        self._model, self._is_retried = model, is_retried
        self._name = name or getattr(model, "model", None)

    async def get_response(self, *arguments: Any, **options: Any) -> ModelResponse:
        """It streams, for only a stream has text to keep, and stops when it is closed."""
        last = None
        async with contextlib.aclosing(self.stream_response(*arguments, **options)) as events:
            async for event in events:
                last = event if hasattr(event, "response") else last
        if last is None or last.type not in ("response.completed", "response.incomplete"):
            raise ModelBehaviorError(f"the model's stream ended at {last and last.type}")
        done = last.response
        counts = usage._response_usage_to_usage(done.usage) if done.usage else Usage(requests=1)
        return ModelResponse(output=done.output, usage=counts, response_id=done.id)

    async def stream_response(self, *arguments: Any, **options: Any) -> Any:
        options |= zip((*_ARGUMENTS, "handoffs", "tracing"), arguments, strict=False)
        is_cut = False
        try:
            async with contextlib.aclosing(self._events(options)) as events:
                async for event in events:
                    is_cut |= event.type == "response.incomplete"
                    yield event
        except Exception as error:
            if self._is_retried and is_cut:
                raise ApplicationError(str(error), non_retryable=True) from None
            if self._is_retried and (final := final_failure(error)):
                raise final from None
            raise

    async def _events(self, options: dict[str, Any]) -> Any:
        settings = ModelSettings(include_usage=True).resolve(options["model_settings"])
        refuse_background(settings.extra_args, settings.extra_body)
        with ModelTurn(self._name, [options["system_instructions"], options["input"]]) as turn:
            _stop_if_cancelled(turn)
            options["model_settings"] = settings
            events: Any = self._model.stream_response(**options)
            async with contextlib.aclosing(events):
                async for event in events:
                    if event.type.endswith(".delta") and isinstance(event.delta, str):
                        turn.write(event.delta, _ARTIFACTS.get(event.type.split(".")[1]))
                        _stop_if_cancelled(turn)
                    elif counts := getattr(getattr(event, "response", None), "usage", None):
                        cached = getattr(counts.input_tokens_details, "cached_tokens", 0)
                        turn.finish(counts.input_tokens, counts.output_tokens, cached or 0)
                    yield event


def _stop_if_cancelled(turn: ModelTurn) -> None:
    """Nothing else interrupts a sub-agent that streams in a task of its own."""
    if turn.step.cancelling:
        raise asyncio.CancelledError
