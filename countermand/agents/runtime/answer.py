"""Where a task's answer is. The same rule reads a stream and a stored task.

1. Its artifacts, if any has content.
2. Otherwise its last status message, unless that only says that the task is over.
3. Otherwise the text that its last messages make up.

Reasoning is never the answer. A task that does not complete keeps the text of rule 3.
"""

import re
from collections.abc import Iterable, Sequence

from countermand.model.values import Part

_ONLY_A_NOTICE = re.compile(
    r"((the|your|task|run|request|job|execution|processing|has|been|was|is|completed?|done|finished"
    r"|processed|succeeded|success|successful|successfully|ok)\b[ .!,]*){1,8}",
    re.IGNORECASE,
)
_A_CANCEL_NOTICE = re.compile(
    r"(the )?(task|run|request) (was |has been )?cancell?ed\b.{0,80}", re.I
)


def text_of(parts: Iterable[Part]) -> str:
    return "".join(part.text or "" for part in parts if part.filename is None)


def is_blank(parts: Iterable[Part]) -> bool:
    return all(part.text == "" and part.filename is None for part in parts)


def before_the_cancel(messages: Sequence[list[Part]]) -> Sequence[list[Part]]:
    """A server that says twice that a task was cancelled leaves the first notice in its history."""
    while messages and _A_CANCEL_NOTICE.fullmatch(text_of(messages[-1])):
        messages = messages[:-1]
    return messages


class Speech:
    """The text of a task's messages, which may be whole ones, or pieces of one text."""

    def __init__(self, messages: Iterable[Sequence[Part]] = ()) -> None:
        self.texts: list[str] = []
        self.in_pieces = False
        self._words = 0
        for message in messages:
            self.add(message)

    def add(self, message: Sequence[Part]) -> bool:
        """Says whether the text so far is still how the text begins."""
        if not (text := text_of(message)):
            return True
        if len(self.texts) == 1 and text != self.texts[0] and text.startswith(self.texts[0]):
            self.texts, self.in_pieces = [text], True  # Each message repeats all the text so far.
            return False
        self._words += " " not in text and not text.endswith(("...", "…"))
        was, self.in_pieces = self.in_pieces, self.in_pieces or text != text.strip()
        self.in_pieces |= self._words > 1
        self.texts.append(text)
        return was

    @property
    def text(self) -> str:
        return ("" if self.in_pieces else "\n").join(self.texts)


def in_messages(status: list[Part], messages: Sequence[list[Part]]) -> list[Part]:
    """Rules 2 and 3. `messages` are the agent's, since it was last spoken to."""
    if status and not _is_notice(status):
        return status
    said = [message for message in messages if message and message != status]
    last: list[list[Part]] = []
    while said and all(part.text is not None for part in said[-1]):  # A tool's record ends a text.
        last.append(said.pop())
    if (speech := Speech(reversed(last))).in_pieces:
        return [Part(text=speech.text)]
    return next(iter(last or said[-1:]), status)


def _is_notice(parts: list[Part]) -> bool:
    return len(parts) == 1 and bool(_ONLY_A_NOTICE.fullmatch((parts[0].text or "").strip()))
