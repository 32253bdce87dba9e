"""The agents, and how each may treat a task. An `endless` one must be told to end."""

from dataclasses import replace
from typing import Any

from countermand.testing import Behaviour
from dev.chaos.program.delegations import GRACE
from dev.chaos.world import coder, jobs, tools

SIMULATED: dict[str, dict[str, Any]] = {
    "streams": {"dialect": "jsonrpc-1.0"},
    "polled": {"dialect": "http+json", "streaming": False},
    "old": {"dialect": "jsonrpc-0.3"},
}

_BRISK = Behaviour(chunks=3, pace=0.1, tokens=10)
_ENDLESS = Behaviour(chunks=1, pace=1, then="run")
BEHAVIOURS = {
    "brisk": _BRISK,
    "slow": replace(_BRISK, pace=0.7),
    "fails": replace(_BRISK, then="fail"),
    "asks": replace(_BRISK, then="ask"),
    "rejects": replace(_BRISK, reply="rejected"),
    "busy": replace(_BRISK, reply="rate-limited"),
    "drops-reply": replace(_BRISK, reply="dropped"),
    "replies-late": replace(_BRISK, reply="late", reply_delay=GRACE + 2),
    "breaks-stream": replace(_BRISK, stream="breaks"),
    "lies-in-stream": replace(_BRISK, pace=0.4, stream="lies"),
    "completes-anyway": replace(_BRISK, pace=0.7, on_cancel="complete"),
    "endless": _ENDLESS,
    "endless-drops-reply": replace(_ENDLESS, reply="dropped"),
    "endless-stops-slowly": replace(_ENDLESS, on_cancel="stop-slowly", stop_delay=2),
    "endless-stops-too-slowly": replace(_ENDLESS, on_cancel="stop-slowly", stop_delay=GRACE + 2),
    "endless-stops-silently": replace(_ENDLESS, on_cancel="stop-silently"),
    "endless-stops-with-error": replace(_ENDLESS, on_cancel="stop-with-error"),
    "endless-needs-asking-twice": replace(_ENDLESS, on_cancel="stop-when-asked-again"),
    "endless-deaf": replace(_ENDLESS, on_cancel="keep-working"),
    "bulky": replace(_BRISK, chunks=1, chunk_size=200_000),
    "replies-424": replace(_BRISK, pace=0.7, reply="http-424"),
    "drops-reply-lists-late": replace(_BRISK, pace=3, reply="dropped", listed_after=5),
}

MANNERS: dict[str, list[str]] = {
    **{name: list(BEHAVIOURS) for name in SIMULATED},
    "resends": ["brisk", "drops-reply-lists-late"],
    "jobs": list(jobs.MANNERS),
    "forks": list(jobs.A2A_MANNERS),
    "coder": list(coder.MANNERS),
    "tools": list(tools.MANNERS),
}
