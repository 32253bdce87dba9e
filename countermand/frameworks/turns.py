"""What the frameworks share about a model's turns: their text, their cost, and the conversation."""

import contextlib
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import lru_cache
from types import TracebackType
from typing import Self

from genai_prices import Usage, calc_price
from pydantic_core import to_json, to_jsonable_python
from temporalio import workflow

from countermand import Saga, current_step

_CHARACTERS_A_TOKEN = 4


class ModelTurn:
    """One request to a model, in a step. Its cost is an estimate until the model gives its own."""

    def __init__(self, model: str | None, prompt: object) -> None:
        self.step = current_step()
        self._model = model or ""
        self._written = 0
        tokens = len(to_json(prompt, fallback=str, bytes_mode="base64")) // _CHARACTERS_A_TOKEN + 1
        self.step.spend(_price(self._model, tokens, 0), tokens, estimated=True)

    def write(self, text: str, artifact: str | None = "reply") -> None:
        """With no `artifact`, as for a tool's arguments, the text is only paid for."""
        if text and artifact:
            self.step.emit(artifact, text)
        before, self._written = self._written, self._written + len(text)
        if tokens := _tokens(self._written) - _tokens(before):
            self.step.spend(_price(self._model, 0, tokens), tokens, estimated=True)

    def finish(self, read: int, written: int, cached: int = 0, usd: Decimal | None = None) -> None:
        """The model's own counts of tokens. Where it gave none, the estimate stands."""
        if read or written:
            usd = _price(self._model, read, written, cached) if usd is None else usd
            self.step.spend(usd, read + written)

    def fail(self, error: BaseException | None) -> None:
        """A request that was refused cost nothing."""
        if getattr(error, "status_code", None) and not self._written:
            self.step.spend(tokens=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        self.fail(error)


def _tokens(characters: int) -> int:
    return -(-characters // _CHARACTERS_A_TOKEN)


@lru_cache(1024)
def _price(model: str, read: int, written: int, cached: int = 0) -> Decimal | None:
    usage = Usage(input_tokens=read, output_tokens=written, cache_read_tokens=cached)
    try:
        return calc_price(usage, model).total_price
    except (LookupError, ValueError):
        return None


@contextlib.contextmanager
def keeping_conversation(saga: Saga, messages: Callable[[], object]) -> Iterator[None]:
    """If the block does not come to its end, the messages so far become a partial artifact."""
    is_news = not saga.cancelling
    try:
        yield
    except BaseException:
        if is_news and workflow.in_workflow():  # The garbage collector may end the block.
            data = to_jsonable_python(messages(), fallback=str, bytes_mode="base64")
            saga.emit("conversation", data, complete=False)
        raise
