"""Turns tracing on where OpenTelemetry's standard variables name a collector."""

import logging
import os
from functools import cache

from temporalio.client import Interceptor

_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")


@cache
def interceptors() -> list[Interceptor]:
    named = next((name for name in _VARIABLES if os.environ.get(name)), None)
    if named is None or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return []
    try:
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from temporalio.contrib.opentelemetry import TracingInterceptor
    except ImportError:
        # The variable may be meant for another program, and must not keep a cancel from going out.
        logging.getLogger(__name__).warning(f"{named} is set, but tracing needs countermand[otel]")
        return []
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        service = os.environ.get("OTEL_SERVICE_NAME", "countermand")
        provider = TracerProvider(resource=Resource.create({"service.name": service}))
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        trace.set_tracer_provider(provider)
    return [TracingInterceptor(always_create_workflow_spans=True)]
