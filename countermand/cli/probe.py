"""`countermand probe`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from countermand.cli import options, output
from countermand.model.text import plain

if TYPE_CHECKING:
    from countermand.agents.a2a.probe import Findings
    from countermand.agents.a2a.settings import A2ASettings
    from countermand.agents.mcp.probe import Findings as ServerFindings
    from countermand.agents.mcp.settings import MCPSettings

_MESSAGE = "Count from 1 to 500, one number on each line. Use no tools, and change nothing."
_OUTPUT = {
    "read-back": "kept by the agent, and can be read back",
    "stream-only": "streamed, but the agent does not keep it",
    "none": "none came",
}


def probe(
    agent: Annotated[
        str, typer.Argument(help="An A2A agent or an MCP server in the config, or an A2A URL.")
    ],
    message: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Something harmless that takes it a while.")
    ] = None,
    wait: Annotated[
        str, typer.Option(metavar="D", help="Cancel at the first output, or after this long.")
    ] = "10s",
    grace: Annotated[str, typer.Option(metavar="D", help="How long it gets to stop.")] = "30s",
    principal: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose credentials to use, if users differ.")
    ] = None,
    config: options.ConfigFile = None,
    json: options.Json = False,
) -> None:
    """Send an A2A agent a task, cancel it, and report what it did. This starts real work.

    Of an MCP server it lists the tools, and calls one only if --message is a tool call.
    """

    async def main() -> int:
        import asyncio
        import signal
        from contextlib import aclosing

        from countermand.agents.a2a.agent import A2AAgent
        from countermand.agents.a2a.probe import probe
        from countermand.agents.mcp.settings import MCPSettings
        from countermand.model.errors import UsageError
        from countermand.model.values import Identity

        limits = options.duration("--wait", wait), options.duration("--grace", grace)
        if not limits[1]:
            raise UsageError("--grace leaves no time to send the cancel; give one such as 30s")
        if message is not None and not message.strip():
            raise UsageError("--message is empty; give the agent something to do")
        settings = _settings(agent, config).acting_for(Identity(principal=principal), agent)
        loop, interrupted = asyncio.get_running_loop(), asyncio.Event()
        signals = signal.SIGINT, signal.SIGTERM

        def interrupt() -> None:
            interrupted.set()
            output.note("cancelling the task; interrupt again to leave without checking on it")
            for each in signals:
                loop.remove_signal_handler(each)

        for each in signals:
            loop.add_signal_handler(each, interrupt)
        if message or not isinstance(settings, MCPSettings):
            output.note(f"warning: this starts real work on {agent}, which may cost money")
        found: Findings | ServerFindings
        if isinstance(settings, MCPSettings):
            from countermand.agents.mcp.probe import survey, try_cancel

            found = await survey(agent, settings)
            if message:
                await try_cancel(found, settings, message, *limits, interrupted)
            text = _server_as_text(found)
        else:
            async with aclosing(A2AAgent(agent, settings)) as adapter:
                found = await probe(adapter, message or _MESSAGE, *limits, interrupted)
            text = _as_text(found)
        output.document(found) if json else output.say(text)
        if found.stop == "unconfirmed":
            output.note(f"warning: the task may still be running; stop it at {agent}")
        return _exit_code(found) if message or not isinstance(settings, MCPSettings) else output.OK

    output.execute(main())


def _settings(agent: str, file: Path | None) -> "A2ASettings | MCPSettings":
    from pydantic import ValidationError

    from countermand.agents.a2a.settings import A2ASettings
    from countermand.agents.acp.settings import ACPSettings
    from countermand.agents.mcp.settings import MCPSettings
    from countermand.model.errors import UsageError
    from countermand.settings.config import load

    if "://" in agent:
        try:
            return A2ASettings(a2a=agent)
        except ValidationError as error:
            fault = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise UsageError(f"the agent's URL {fault}") from None
    config = load(file)
    if (settings := config.agents.get(agent)) is None:
        raise UsageError(f"{config.unknown_agent(agent)}, or give its URL")
    if not isinstance(settings, A2ASettings | MCPSettings):
        what = "an ACP agent" if isinstance(settings, ACPSettings) else "not an A2A agent"
        raise UsageError(f"{agent} is {what}; give probe an agent that has `a2a: URL` or `mcp:`")
    config.model_copy(update={"agents": {agent: settings}}).check_agents()
    return settings


def _as_text(found: "Findings") -> str:
    look_up = {True: "can be looked up", False: "cannot be looked up", None: None}
    rows = {
        "agent": found.agent,
        "dialect": f"{found.dialect}, {'streamed' if found.streams else 'polled'}",
        "task": found.task_id,
        "stop": _stop(found),
        "output": _OUTPUT.get(found.partial_output or ""),
        "lost send": look_up[found.look_up],
        "left behind": found.unclean,
        "detail": found.detail,
        "set": ", ".join(f"{key}: {str(value).lower()}" for key, value in found.config.items()),
    }
    return _table(rows)


def _server_as_text(found: "ServerFindings") -> str:
    rows = {
        "agent": found.agent,
        "protocol": f"MCP {found.version} over {found.transport}",
        "stop": _stop(found),
        "left behind": found.unclean,
        "detail": found.detail,
    }
    tools = [f"  {plain(tool):<24} {what}" for tool, what in found.evidence.items()]
    lines = [_table(rows), "tools, and the evidence that a call has stopped:", *tools]
    if found.suggested:
        lines.append("the server's hints suggest these for mcp_tools(); keep those that you trust:")
        lines += [plain(f"{kind}={names!r}") for kind, names in found.suggested.items()]
    return "\n".join(lines)


def _stop(found: "Findings | ServerFindings") -> str:
    if found.stop_ms is None:
        return found.stop or "not tried"
    return f"{found.stop}: it read {found.state} {found.stop_ms:,} ms after the cancel"


def _table(rows: Mapping[str, str | None]) -> str:
    return "\n".join(f"{name:<12} {plain(value)}" for name, value in rows.items() if value)


def _exit_code(found: "Findings | ServerFindings") -> int:
    if found.stop == "unconfirmed" or found.unclean:
        return output.UNCLEAN
    if found.stop is None:
        return output.TOO_LATE if found.state == "completed" else output.FAILED
    return output.OK
