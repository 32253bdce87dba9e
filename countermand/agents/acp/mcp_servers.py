"""The configured MCP servers, as `session/new` takes them."""

import os
import shutil
from collections.abc import Container, Mapping

from countermand.agents.acp.settings import ACPSettings, MCPServer
from countermand.agents.runtime.json_values import Json
from countermand.model.errors import UsageError


def mcp_servers(settings: ACPSettings, version: int, accepted: Container[str]) -> list[Json]:
    """Raises UsageError for a server that the agent would have to go without."""
    servers = []
    for name, server in settings.mcp_servers.items():
        transport = "http" if server.url else "stdio"
        if transport not in accepted:
            raise UsageError(f"it takes no MCP server over {transport}; remove mcp_servers.{name}")
        typed = {} if (version, transport) == (1, "stdio") else {"type": transport}
        details = _remote(server) if server.url else _local(name, server, settings)
        servers.append({"name": name, **typed, **details})
    return servers


def _remote(server: MCPServer) -> Json:
    token = {"Authorization": f"Bearer {os.environ[server.token_env]}"} if server.token_env else {}
    secret = {header: os.environ[variable] for header, variable in server.headers_env.items()}
    return {"url": server.url, "headers": _pairs(server.headers | secret | token)}


def _local(name: str, server: MCPServer, settings: ACPSettings) -> Json:
    assert server.command is not None
    # The protocol wants an absolute path.
    found = shutil.which(server.command, path=settings.environment().get("PATH"))
    if found is None:
        raise UsageError(
            f"the command {server.command!r} of its MCP server {name} was not found; install it "
            "on the worker's PATH or give its full path"
        )
    env = {variable: os.environ[variable] for variable in server.pass_env} | server.env
    return {"command": os.path.abspath(found), "args": server.args, "env": _pairs(env)}


def _pairs(values: Mapping[str, str]) -> list[Json]:
    return [{"name": name, "value": value} for name, value in values.items()]
