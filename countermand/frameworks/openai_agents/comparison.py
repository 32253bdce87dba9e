"""What a resumed run compares of the activities of the OpenAI Agents SDK."""

import contextlib
import glob
import json
from typing import Any

from countermand import compare_arguments

_NOT_SENT = ("tracing", "streaming_topic", "streaming_batch_interval")


def compare_tool(activity: str) -> None:
    """Its arguments are the call's id, the model's JSON, and the run's context."""

    def work(arguments: list[Any]) -> Any:
        _, given, *rest = arguments
        with contextlib.suppress(ValueError):
            given = json.loads(given or "{}")
        return [given, *rest]

    compare_arguments(glob.escape(activity), work, occasion=lambda arguments: arguments[0])


def _turn(arguments: list[Any]) -> Any:
    return {key: value for key, value in arguments[0].items() if key not in _NOT_SENT}


compare_arguments("invoke_model_activity*", _turn, occasion=lambda given: len(given[0]["input"]))
for _mcp in ("temporalio.mcp.*", "*-call-tool-v2"):
    compare_arguments(_mcp, list)  # They have more than the model's: the tenant, for one.
