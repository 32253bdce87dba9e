"""The id that a page gets with a question, and sends back with its answer.

Both protocols end the stream at a question, and the answer's request carries it on, perhaps at
another gateway. So the id says how far the page has read. Nothing in it is trusted.
"""

import base64
import hashlib
import json

from countermand.model.errors import UsageError, clip
from countermand.model.outcome import Question
from countermand.model.values import Record

_PREFIX = "ask_"

Position = dict[str, int]
"""How many events of each workflow in a run's tree have been told, by the workflow's path."""


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


class Ticket(Record):
    run: str
    name: str
    asking: str
    """An agent asks all its questions under one name. This tells them apart."""
    told: Position

    @classmethod
    def of(cls, run: str, question: Question, told: Position) -> "Ticket":
        return cls(run=run, name=question.name, asking=_asking(question), told=told)

    def is_for(self, question: Question) -> bool:
        return (self.name, self.asking) == (question.name, _asking(question))

    @property
    def id(self) -> str:
        text = json.dumps([self.run, self.name, self.asking, self.told], separators=(",", ":"))
        return _PREFIX + base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")

    @classmethod
    def read(cls, id: str) -> "Ticket":
        try:
            run, name, asking, told = json.loads(
                base64.urlsafe_b64decode(id[len(_PREFIX) :] + "==")
            )
            return cls(run=run, name=name, asking=asking, told=told)
        except (ValueError, TypeError, RecursionError):
            raise UsageError(
                f"{clip(id, 60)!r} is not the id of a question; send back one that a stream gave"
            ) from None


def is_ticket(id: object) -> bool:
    return isinstance(id, str) and id.startswith(_PREFIX)


def _asking(question: Question) -> str:
    return digest(question.earlier, question.text)[:8]
