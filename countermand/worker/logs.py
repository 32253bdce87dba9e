"""Sends all logs to stderr, as text or JSON."""

import contextlib
import logging
import os
import sys

from temporalio import activity, workflow
from temporalio.runtime import (
    LogForwardingConfig,
    LoggingConfig,
    PrometheusConfig,
    Runtime,
    TelemetryConfig,
    TelemetryFilter,
)

from countermand.model.errors import UsageError

FORMAT_VARIABLE = "COUNTERMAND_LOG_FORMAT"
METRICS_VARIABLE = "COUNTERMAND_METRICS"
LEVEL_VARIABLE = "COUNTERMAND_LOG_LEVEL"


def configure(json: bool = False, level: str = "info", metrics: str | None = None) -> None:
    """The two variables, where set, override `level` and can turn `json` on.

    With `metrics`, a HOST:PORT, Temporal's runtime also serves Prometheus there.
    """
    handler = _Stderr(json)
    handler.lines()  # Or the first line might import structlog inside a workflow's sandbox.
    _send_to(handler, level, metrics)


def configure_for_a_client() -> None:
    """Only errors, for a command that runs none of the user's steps or delegations."""
    _send_to(_Stderr(json=False), "error")


def _send_to(handler: logging.Handler, level: str, metrics: str | None = None) -> None:
    level = os.environ.get(LEVEL_VARIABLE, level).upper()
    if level not in logging.getLevelNamesMapping():
        raise UsageError(f"{LEVEL_VARIABLE} must be debug, info, warning or error, not {level!r}")
    logging.basicConfig(handlers=[handler], level=level, force=True)
    logging.captureWarnings(True)
    # These log each request's URL and, when debugging, its headers.
    for name in ("httpx", "httpcore", "botocore", "urllib3"):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("temporalio.worker").setLevel(max(logging.WARNING, logging.root.level))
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

    def __init__(self, json: bool) -> None:
        super().__init__()
        self._json = json or os.environ.get(FORMAT_VARIABLE) == "json"
        self._lines: logging.Formatter | None = None

    def lines(self) -> logging.Formatter:
        """structlog imports rich and pygments, which a command that logs nothing can do without."""
        if self._lines is None:
            from countermand.worker import log_lines

            self._lines = log_lines.set_up(self._json)
        return self._lines

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.lines().format(record) + "\n")
        except Exception:
            self.handleError(record)
