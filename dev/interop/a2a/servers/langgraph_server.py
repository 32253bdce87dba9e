"""LangGraph's in-memory server, started as `langgraph dev` starts it."""

from pathlib import Path

from common import listen
from langgraph_api import cli

GRAPHS = Path(__file__).with_name("langgraph_graphs.py")

listener, url = listen()
# It would find the port taken, by `listener`, and put another in its card.
cli._resolve_port = lambda host, port: listener.getsockname()[1]
cli.run_server(
    fd=listener.fileno(),
    graphs={name: f"{GRAPHS}:{name}" for name in ("awaiting", "blocking")},
    n_jobs_per_worker=10,
    disable_persistence=True,
    # The model writes the work log from the event loop.
    allow_blocking=True,
    # Telemetry is off. Were any sent, it would come back here.
    env={"LANGSMITH_ENDPOINT": url},
)
