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
