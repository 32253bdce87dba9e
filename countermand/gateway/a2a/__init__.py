"""Countermand as an A2A server. It keeps no state: every answer is read from Temporal.

A request passes from the gateway's `app` through `wire` (a2a-sdk's routes, and the older
dialects) to `handler` (the operations). Needs the `gateway` extra.
"""

import os

# The SDK reads this as it is imported. Unless it is off, its old tracing warns that it is old.
os.environ.setdefault("OTEL_INSTRUMENTATION_A2A_SDK_ENABLED", "false")
