"""Countermand as an MCP server: each delegation is a tool. Every answer is read from Temporal.

A request passes from `http` or `stdio`, through the SDK and `server`, to `calls` or `tasks`.
All modules but this one and `oauth` need the `mcp` extra.
"""

from importlib.metadata import version
from importlib.util import find_spec

NEEDS_EXTRA = "serving MCP needs the mcp extra: install countermand[mcp]"


def is_installed() -> bool:
    """Other packages bring older versions of the SDK, which must not break the gateway."""
    if find_spec("mcp") is None:
        return False
    major, minor, *_ = version("mcp").split(".")
    return major == "2" and int(minor) >= 4
