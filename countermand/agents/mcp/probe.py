"""Learns a server's tools and what a cancel can promise, and may try one on a real call."""

import asyncio
import time
import uuid
from typing import Any

from pydantic import BaseModel

from countermand.adapters import NoEvidence, NotStarted, Request
from countermand.agents.mcp.adapter import MCPAdapter
from countermand.agents.mcp.connection import Connection, NoAnswer
from countermand.agents.mcp.settings import MCPSettings
from countermand.model.errors import Unavailable, UsageError
from countermand.model.values import Part


class Findings(BaseModel):
    agent: str
    version: str
    transport: str
    evidence: dict[str, str]
    """By tool: what will show that a cancelled call has stopped."""
    tools: list[dict[str, Any]]
    """As the server lists them."""
    read_only: list[str]
    """As the config has it."""
    suggested: dict[str, list[str]]
    """Declarations that the server's hints point to. Nothing acts on them."""
    state: str | None = None
    stop: str | None = None
    stop_ms: int | None = None
    unclean: str | None = None
    detail: str | None = None


async def survey(name: str, settings: MCPSettings) -> Findings:
    """It calls no tool. Raises Unavailable."""
    connection = Connection(settings)
    try:
        await connection.list_tools()
    except NoAnswer as error:
        raise Unavailable(f"cannot list the tools of {name}: {error}") from None
    finally:
        await connection.close()
    found = Findings(
        agent=name,
        version=connection.version,
        transport="stdio" if connection.process else "http",
        evidence={tool: _evidence(connection, tool, settings) for tool in connection.tools},
        read_only=settings.read_only,
        suggested=_suggested(connection, settings),
        tools=[
            tool.model_dump(mode="json", by_alias=True, exclude_none=True)
            for tool in connection.tools.values()
        ],
    )
    said = [found.evidence, found.tools, found.suggested]
    found.evidence, found.tools, found.suggested = connection.scrubber.value(said)
    return found


def _suggested(connection: Connection, settings: MCPSettings) -> dict[str, list[str]]:
    """Only a hint that is given counts, though MCP takes every other tool for destructive."""
    suggested: dict[str, list[str]] = {"read_only": [], "irreversible": []}
    for name, tool in connection.tools.items():
        if tool.annotations is None or name in settings.read_only:
            continue
        if tool.annotations.read_only_hint:
            suggested["read_only"].append(name)
        elif tool.annotations.destructive_hint:
            suggested["irreversible"].append(name)
    return {kind: tools for kind, tools in suggested.items() if tools}


def _evidence(connection: Connection, tool: str, settings: MCPSettings) -> str:
    if tool in settings.read_only:
        return "none is needed"
    if connection.process:
        return "the exit of its process"
    is_trusted = connection.is_stateless or settings.trust_cancelled
    if connection.may_run_as_task(connection.tools[tool]):
        if not is_trusted:
            return "none"
        return "its task's status, if the server makes it a task"
    return "none" if connection.is_stateless else "the server's answer, if it gives one"


async def try_cancel(
    found: Findings,
    settings: MCPSettings,
    message: str,
    wait: float,
    grace: float,
    now: asyncio.Event,
) -> None:
    """Call a tool, and cancel it at its first progress, after `wait`, or once `now` is set."""
    adapter, scrub = MCPAdapter(settings.model_copy(update={"spares": 0})), settings.scrubber()
    try:
        id = await adapter.start(Request(f"probe-{uuid.uuid4().hex}", [Part(text=message)]))
        limit = time.monotonic() + wait
        while (task := await adapter.read(id)).state == "working" and not task.detail:
            if now.is_set() or time.monotonic() > limit:
                break
            await asyncio.sleep(0.01)
        if task.state in ("working", "input-required"):
            found.stop, asked_at = "unconfirmed", time.monotonic()
            await adapter.cancel(id)
            while (task := await adapter.read(id)).state in ("working", "input-required"):
                if (waited := time.monotonic() - asked_at) > grace:
                    raise NoEvidence("it was still working at the end of the grace")
                if waited > grace / 2:
                    await adapter.kill(id)
                await asyncio.sleep(0.005)
            found.stop_ms = round(1000 * (time.monotonic() - asked_at))
            stopped = "killed" if task.killed else "confirmed"
            found.stop = "finished" if task.state == "completed" else stopped
        found.state, found.detail, found.unclean = task.state, task.detail, task.unclean
    except NotStarted as error:
        raise UsageError(scrub.diagnostic(str(error))) from None
    except NoEvidence as error:
        found.stop, found.detail = "unconfirmed", str(error)
    finally:
        await adapter.aclose()
    found.detail = found.detail and scrub.diagnostic(found.detail)
    found.unclean = found.unclean and scrub.diagnostic(found.unclean)
