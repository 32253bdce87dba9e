"""One answer of a scripted model."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

PROMPT_TOKENS = 100


@dataclass(frozen=True)
class Turn:
    """It says `text`, a word at a time, then makes its `calls`: each a tool and arguments."""

    text: str = ""
    calls: Sequence[tuple[str, dict[str, Any]]] = ()
    pace: float = 0
    """Seconds before each word."""
    hold: bool = False
    """After its words it waits for the model's `release()`."""
    cut: bool = False
    """It ends as one does that has reached the limit on its output."""
    status: int = 200
    """With any other, the answer is an error whose code is `text`."""
    items: Sequence[dict[str, Any]] = ()
    """More output in the Responses API, as it stands: a `shell_call`, for one."""

    @property
    def words(self) -> list[str]:
        return re.findall(r"\s*\S+\s*", self.text)

    @property
    def tokens(self) -> int:
        """What it says that it wrote: a token for each word, and five for each call."""
        return len(self.words) + 5 * len(self.calls)

    def numbered_calls(self, number: int) -> list[tuple[str, str, str]]:
        """The id, tool and arguments of each, as this is turn `number`."""
        return [
            (f"call_{number}_{index}", name, json.dumps(arguments))
            for index, (name, arguments) in enumerate(self.calls)
        ]
