"""What a line of the log looks like, by structlog. A line about a run carries its id."""

import logging
import sys
from functools import partial
from typing import Any

import structlog
from structlog.typing import EventDict, Processor
from temporalio import activity

from countermand.agents.secrets.scrubber import Scrubber, of_the_environment
from countermand.model.text import plain

_OURS = ("level", "timestamp", "run")


def set_up(json: bool) -> logging.Formatter:
    """Sends structlog's own lines through `logging` too, and gives the formatter for all."""
    shared: list[Processor] = [
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        _add_run,
    ]
    render: list[Processor] = [structlog.processors.JSONRenderer()]
    if not json:
        render = [_escape_controls, structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty())]
    structlog.configure(
        processors=[*shared, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
    )
    return structlog.stdlib.ProcessorFormatter(
        foreign_pre_chain=shared,
        processors=[
            structlog.stdlib.ProcessorFormatter.remove_processors_meta,
            structlog.processors.format_exc_info,  # Never with locals, which may be secret.
            partial(_mask_secrets, of_the_environment()),
            *render,
        ],
    )


def _add_run(_: Any, __: str, event: EventDict) -> EventDict:
    extra = vars(event["_record"]) if "_record" in event else {}
    context = extra.get("temporal_workflow") or extra.get("temporal_activity") or {}
    run = context.get("workflow_id") or (activity.in_activity() and activity.info().workflow_id)
    return {**({"run": run} if run else {}), **extra.get("fields", {}), **event}


def _mask_secrets(scrub: Scrubber, _: Any, __: str, event: EventDict) -> EventDict:
    """Anyone's code may log one: a step's, an adapter's or a library's."""

    def masked(value: object) -> object:
        said = value if isinstance(value, str) else repr(value)
        return value if (shown := scrub.text(said)) == said else shown

    return {key: value if key in _OURS else masked(value) for key, value in event.items()}


def _escape_controls(_: Any, __: str, event: EventDict) -> EventDict:
    return {
        key: plain(value, lines=key == "exception") if isinstance(value, str) else value
        for key, value in event.items()
    }
