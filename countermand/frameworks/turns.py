"""What the frameworks share about a model's turns: their text and their cost.

A turn has ten minutes and four tries. A request that is refused, finds no quota, or is cut at its
limit of tokens is not sent again. While a turn streams its tokens are an estimate, and the budget
goes by the low end: a token for each word, with the prompt priced as cached.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from functools import lru_cache
from types import TracebackType
from typing import Any, Self

from genai_prices import Usage, calc_price
from pydantic_core import to_jsonable_python
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from countermand import Effect, UsageError, current_step

TURN_TIMEOUT = timedelta(minutes=10)
TURN_RETRIES = RetryPolicy(maximum_attempts=4)
INTERRUPTED = Effect(read_only=True, on_cancel="interrupt")
"""For a model that works inside a tool's step. A cancel waits for the tool, but not for it."""

_CHARACTERS_A_TOKEN = 4
_TOKENS_A_FILE = 1000
"""About what an image costs. It does not go by the file's size."""
_WORD = re.compile(r"[^\W\u2e80-\ud7ff]{1,16}|[\u2e80-\ud7ff]{1,3}")
"""A token is hardly ever more than one of these. The second kind is for scripts with no spaces."""
_FILE = re.compile(r"data:[^,]{0,200};base64,|[\w+/=-]{1000,}\Z", re.ASCII)
_NOT_READ = re.compile(r"(.*_)?(id|type|kind|role|status|signature|annotations|logprobs)")


@dataclass
class _Size:
    characters: int = 0
    words: int = 0
    files: int = 0

    def add(self, value: object) -> None:
        """Of JSON. It leaves out keys and ids, which a model is not sent as they stand."""
        if isinstance(value, dict):
            self.add([each for key, each in value.items() if not _NOT_READ.fullmatch(key)])
        elif isinstance(value, list):
            for each in value:
                self.add(each)
        elif isinstance(value, str) and _FILE.match(value):
            self.files += 1
        elif value is not None:
            self.characters += len(str(value))
            self.words += len(_WORD.findall(str(value)))

    @property
    def tokens(self) -> int:
        text = max(-(-self.characters // _CHARACTERS_A_TOKEN), self.words)
        return text + self.files * _TOKENS_A_FILE


class ModelTurn:
    """One request to a model, in a step. Its cost is an estimate until the model gives its own.

    The estimate's low end is a token for each word, at the price of a prompt that is all cached.
    """

    def __init__(self, model: str | None, prompt: object) -> None:
        self.step = current_step()
        self.close = self.step.cancel_at_end()
        """A tool may leave a sub-agent behind in a task of its own."""
        self._model = model or ""
        self._written, self._open_word = _Size(), ""
        read = _Size()
        read.add(to_jsonable_python(prompt, fallback=str, bytes_mode="base64"))
        self.step.spend(
            *(_price(self._model, read.tokens, 0), read.tokens),
            estimated=True,
            least_usd=_price(self._model, read.words, 0, cached=read.words),
            least_tokens=read.words,
        )

    def write(self, text: str, artifact: str | None = "reply") -> None:
        """With no `artifact`, as for a tool's arguments, the text is only paid for."""
        if text and artifact:
            self.step.emit(artifact, text)
        before, joined = self._written.tokens, self._open_word + text
        found = _WORD.findall(joined)
        words = len(found) - bool(self._open_word)
        self._open_word = found[-1] if found and joined.endswith(found[-1]) else ""
        self._written.characters += len(text)
        self._written.words += words
        if (tokens := self._written.tokens - before) or words:
            self.step.spend(
                *(_price(self._model, 0, tokens), tokens),
                estimated=True,
                least_usd=_price(self._model, 0, words),
                least_tokens=words,
            )

    def finish(self, read: int, written: int, cached: int = 0, usd: Decimal | None = None) -> None:
        """The model's own counts of tokens. Where it gave none, the estimate stands."""
        if read or written:
            usd = _price(self._model, read, written, cached) if usd is None else usd
            self.step.spend(usd, read + written)

    def fail(self, error: BaseException | None) -> None:
        """A request that was refused cost nothing."""
        if getattr(error, "status_code", None) and not self._written.characters:
            self.step.spend(tokens=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        self.close()
        self.fail(error)


def final_failure(error: BaseException) -> ApplicationError | None:
    """What to raise in place of a provider's error that another try could only repeat."""
    status = getattr(error, "status_code", None)
    is_refused = isinstance(status, int) and 400 <= status < 500 and status not in (408, 409, 429)
    is_unpaid = "insufficient_quota" in f"{getattr(error, 'code', '')} {error}"
    if is_refused or is_unpaid or isinstance(error, UsageError):
        return ApplicationError(str(error), type=type(error).__name__, non_retryable=True)
    return None


def refuse_background(*settings: Any) -> None:
    """Each of `settings` is a mapping that goes into a request, or None."""
    for each in settings:
        if isinstance(each, dict) and (each.get("background") or each.get("openai_background")):
            raise UsageError(
                "a response in background mode would go on, and be billed, after a cancel; "
                "take `background` out of the model's settings"
            )


def digest_of(settings: object) -> str:
    """For history, where a model's settings may not go: they can hold a key."""
    data = to_jsonable_python(settings, fallback=lambda v: type(v).__name__, bytes_mode="base64")
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


@lru_cache(1024)
def _price(model: str, read: int, written: int, cached: int = 0) -> Decimal | None:
    usage = Usage(input_tokens=read, output_tokens=written, cache_read_tokens=cached)
    try:
        return calc_price(usage, model).total_price
    except (LookupError, ValueError):
        return None
