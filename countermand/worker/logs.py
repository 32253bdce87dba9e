"""Logs on stderr, by structlog, as text or JSON. A line about a run carries its id."""

import contextlib
import logging
import os
import sys
from functools import partial
from typing import Any

import structlog
from structlog.typing import EventDict, Processor
from temporalio import activity, workflow
from temporalio.runtime import (
    LogForwardingConfig,
    LoggingConfig,
    PrometheusConfig,
    Runtime,
    TelemetryConfig,
    TelemetryFilter,
)

from countermand.agents.secrets.scrubber import Scrubber, of_the_environment
from countermand.model.errors import UsageError
from countermand.model.text import plain

FORMAT_VARIABLE = "COUNTERMAND_LOG_FORMAT"
METRICS_VARIABLE = "COUNTERMAND_METRICS"
LEVEL_VARIABLE = "COUNTERMAND_LOG_LEVEL"
_OURS = ("level", "timestamp", "run")


def configure(json: bool = False, level: str = "info", metrics: str | None = None) -> None:
    """The two variables, where set, override `level` and can turn `json` on.

    With `metrics`, a HOST:PORT, Temporal's runtime also serves Prometheus there.
    """
    level = os.environ.get(LEVEL_VARIABLE, level).upper()
    if level not in logging.getLevelNamesMapping():
        raise UsageError(f"{LEVEL_VARIABLE} must be debug, info, warning or error, not {level!r}")
    shared: list[Processor] = [
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        _add_run,
    ]
    render: list[Processor] = [structlog.processors.JSONRenderer()]
    if not json and os.environ.get(FORMAT_VARIABLE) != "json":
        render = [_escape_controls, structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty())]
    handler = _Stderr()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=shared,
            processors=[
                structlog.stdlib.ProcessorFormatter.remove_processors_meta,
                structlog.processors.format_exc_info,  # Never with locals, which may be secret.
                partial(_mask_secrets, of_the_environment()),
                *render,
            ],
        )
    )
    structlog.configure(
        processors=[*shared, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
    )
    logging.basicConfig(handlers=[handler], level=level, force=True)
    logging.captureWarnings(True)
    # These log each request's URL and, when debugging, its headers.
    for name in ("httpx", "httpcore", "botocore", "urllib3"):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("temporalio.worker").setLevel(logging.WARNING)
    workflow.logger.workflow_info_on_message = False
    activity.logger.activity_info_on_message = False
    # Temporal's core writes to stdout unless it is told otherwise.
    core = LoggingConfig(
        filter=TelemetryFilter(core_level="ERROR", other_level="ERROR"),
        forwarding=LogForwardingConfig(logging.getLogger("temporalio.core")),
    )
    endpoint = metrics and PrometheusConfig(
        metrics, counters_total_suffix=True, unit_suffix=True, durations_as_seconds=True
    )
    try:
        runtime = Runtime(telemetry=TelemetryConfig(logging=core, metrics=endpoint or None))
    except (ValueError, RuntimeError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UsageError(
            f"cannot serve metrics at {metrics!r} ({cause}); give a free IP:PORT"
        ) from None
    with contextlib.suppress(RuntimeError):  # The program has made a runtime of its own.
        Runtime.set_default(runtime)


class _Stderr(logging.Handler):
    """Writes to whatever stderr is at the time, so that a live display can keep its place."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
        except Exception:
            self.handleError(record)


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
