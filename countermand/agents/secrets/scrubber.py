"""Masks the secrets that an agent was given in whatever it says. Scrub first, and then cut."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import ValidationError

from countermand.agents.secrets import variables
from countermand.agents.secrets.spellings import CONTEXT, LONG, Secret, Span, Text, is_distinctive
from countermand.model.errors import CountermandError, clip, describe

MASK = "[secret]"
_SHORTEST_DOUBTFUL = 6
_LONGEST_DIAGNOSTIC = 32 * 1024


class Scrubber:
    """It also masks what the `others` do. With `latest`, it forgets all but so many secrets.

    Its tables are replaced and never changed, so any thread may use it.
    """

    def __init__(
        self, secrets: Iterable[str] = (), *others: "Scrubber", latest: int | None = None
    ) -> None:
        self._secrets: dict[str, Secret] = {}
        self._doubtful: dict[str, Secret] = {}
        self._others = others
        self._latest = latest
        self.add(secrets)

    def __bool__(self) -> bool:
        return bool(self._secrets or self._doubtful or any(self._others))

    # What to mask.

    def add(self, secrets: Iterable[str]) -> None:
        self._secrets = self._with(self._secrets, map(variables.bare, secrets))

    def add_variables(self, given: Mapping[str, str | None], *, written: bool = False) -> None:
        """Variables or headers, which may be secrets or settings.

        Where that is unclear, a value that is `written` in the config is masked only in
        diagnostics. One that was kept out of the config is taken for a secret, if it is long.
        """
        for name, value in given.items():
            if secrets := variables.secrets_in(name, value := variables.bare(value or "")):
                self.add(secrets)
            elif len(value) >= _SHORTEST_DOUBTFUL and variables.may_be_secret(name, value):
                if written or len(value) < LONG:
                    self._doubtful = self._with(self._doubtful, [value])
                else:
                    self.add([value])

    def include(self, other: "Scrubber") -> None:
        """Take on the secrets that `other` has now."""
        self._secrets = self._secrets | other._secrets

    def _with(self, known: dict[str, Secret], values: Iterable[str]) -> dict[str, Secret]:
        new = {value: known.get(value) or Secret(value) for value in values if value}
        kept = [(value, secret) for value, secret in known.items() if value not in new]
        return dict([*kept, *new.items()][-(self._latest or 0) :])

    def _all(self, doubtful: bool = False) -> list[Secret]:
        own = self._doubtful if doubtful else self._secrets
        return [*own.values(), *(each for other in self._others for each in other._all(doubtful))]

    def holds_a_secret(self, value: str) -> bool:
        """Whether a variable's value is one of its own, or has a long one in it."""
        long = (secret for secret in self._all() if not secret.is_a_word)
        return variables.bare(value) in self._secrets or bool(_spans(long, Text(value)))

    # Masking.

    def text(self, text: str) -> str:
        """For output, in which nothing but a whole secret may change."""
        return _masked(text, _spans(self._all(), Text(text)))

    def diagnostic(self, text: str) -> str:
        """For errors, progress and logs. Doubtful values and pieces of secrets go too."""
        if not self:
            return text
        secrets = self._all()
        masked = _masked(text, _spans([*secrets, *self._all(doubtful=True)], Text(text)))
        rest = Text(clip(masked, _LONGEST_DIAGNOSTIC))
        return _masked(rest.raw, [span for secret in secrets for span in secret.pieces(rest)])

    def describe(self, error: BaseException) -> str:
        """What went wrong, in one line."""
        said = f"{type(error).__name__}: {error}"
        if isinstance(error, ValidationError | CountermandError) or not str(error):
            said = describe(error)
        return clip(" ".join(self.diagnostic(said).split()))

    def value(self, value: Any, *, is_message: bool = False) -> Any:
        """For JSON. A secret that is a word leaves its keys as they are.

        In a protocol's message, such a word may also be a state, a part of an id, or the end of
        a longer word that the last chunk began. So it goes only from the inside of a sentence,
        and the rest is left to the reports.
        """
        if not (secrets := self._all()):
            return value
        words = [secret for secret in secrets if secret.is_a_word]
        long = [secret for secret in secrets if not secret.is_a_word]

        def scrubbed(value: Any) -> Any:
            if isinstance(value, list):
                return [scrubbed(item) for item in value]
            if isinstance(value, dict):
                return {_masked(k, _spans(long, Text(k))): scrubbed(v) for k, v in value.items()}
            if not isinstance(value, str):
                return value
            spans = _spans(words, text := Text(value))
            if is_message:
                spans = [(a, b) for a, b in spans if " " in value and a > 0 and b < len(value)]
            return _masked(value, spans + _spans(long, text))

        return scrubbed(value)


class TextStream:
    """A text that comes in pieces. What may be a secret's beginning waits for the next piece."""

    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber = scrubber
        self._before = self._held = ""

    def feed(self, piece: str) -> str:
        text = self._before + self._held + piece
        begun = (secret.begun(text) for secret in self._scrubber._all())
        return self._release(text, min(begun, default=len(text)))

    def flush(self) -> str:
        """The rest. It may have been cut short, so much of a secret counts as the secret."""
        rest = self._release(text := self._before + self._held, len(text))
        return MASK if is_distinctive(Text(rest).letters) else rest

    def _release(self, text: str, end: int) -> str:
        start = len(self._before)
        spans = [(a, b) for a, b in _spans(self._scrubber._all(), Text(text)) if start <= a < end]
        end = max(start, end, *(b for _, b in spans))
        self._held = text[end:]
        self._before = "" if any(b == end for _, b in spans) else text[:end][-CONTEXT:]
        return _masked(text[:end], spans)[start:]


of_this_process = Scrubber()
"""The secrets that the config names, whichever agent they are for."""


def of_the_environment() -> Scrubber:
    """Those, and every other that is among this process's variables."""
    found = (variables.secrets_in(name, value) for name, value in os.environ.items())
    return Scrubber((secret for secrets in found for secret in secrets), of_this_process)


def _spans(secrets: Iterable[Secret], text: Text) -> list[Span]:
    return [span for secret in secrets for span in secret.spans(text)]


def _masked(text: str, spans: list[Span]) -> str:
    pieces, at = [], 0
    for start, end in sorted(spans):
        if start >= at and text[max(start - 1, 0) : end + 1] != MASK:
            pieces += [text[at:start], MASK]
        elif start >= at:
            continue  # The secret is the word in a mask.
        at = max(at, end)
    return "".join([*pieces, text[at:]]) if pieces else text
