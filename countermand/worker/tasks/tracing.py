"""OpenTelemetry: a trace that goes from the caller through the run and on into its agents."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from countermand.model.messages import Job


@contextmanager
def traced(job: Job) -> Iterator[None]:
    """A span around one job, whose context the adapter passes on to the agent."""
    if "temporalio.contrib.opentelemetry" not in sys.modules:
        yield  # Nothing has brought a trace this far.
        return
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    with trace.get_tracer("countermand").start_as_current_span(
        f"{job.action} {job.call.agent}",
        kind=trace.SpanKind.CLIENT,
        attributes={"countermand.run": job.call.run, "countermand.agent": job.call.agent},
    ):
        # Only the trace's ids. Baggage is the caller's own business, and not an agent's.
        TraceContextTextMapPropagator().inject(job.call.trace)
        yield
