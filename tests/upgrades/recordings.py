"""The files of one release's recordings.

recorded/VERSION/NAME.json.gz     a history, as Temporal exports it, with what was read from it
recorded/VERSION/store*.json.gz   the store's files, by name
recorded/VERSION/names.json       the patch ids and the workflow types that its code has
"""

import gzip
import json
from dataclasses import dataclass
from pathlib import Path

from temporalio.client import WorkflowHistory

from dev.interop.environments import QUIET

RECORDED = Path(__file__).parent / "recorded"
STORES = "store*.json.gz"
NAMES = "names.json"
NAMESPACE = "default"


def write(path, value):
    path.write_bytes(gzip.compress(json.dumps(value, sort_keys=True).encode(), mtime=0))


def read(path):
    return json.loads(gzip.decompress(path.read_bytes()))


@dataclass
class Recording:
    history: WorkflowHistory
    told: dict | None
    """The Outcome so far, as that release read it from this history."""
    memo: dict | None
    """The settled Outcome, as it was stored."""
    artifacts: list[str] | None
    """The SHA-256 of the text of each of that Outcome's artifacts."""
    module: str = "tests.upgrades.delegations"
    """What the worker served."""

    @classmethod
    def load(cls, path):
        fields = read(path)
        return cls(WorkflowHistory.from_json(fields.pop("id"), fields.pop("history")), **fields)


def recordings():
    return sorted(path for path in RECORDED.glob("*/*.json.gz") if not path.match(STORES))


def environment(model_url):
    """What the frameworks of the model loops read as they are imported."""
    return QUIET | {"OPENAI_BASE_URL": model_url, "OPENAI_API_KEY": "none"}
