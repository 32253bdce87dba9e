"""Reads a list of MCP servers as Claude Desktop, Cursor and VS Code write it."""

import os
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from countermand.agents.mcp.settings import MCPSettings
from countermand.settings.documents import Document, Location
from countermand.settings.yaml_values import OddNumber, leaves, replaced

KEYS = ("mcpServers", "servers")
OF_THE_HOST = ("inputs", "$schema", "globalShortcut", "preferences")
"""What a host's file has beside its list."""
_TRANSPORTS = ("stdio", "http", "streamablehttp")
_NOT_OURS = {
    *("alwaysAllow", "autoApprove", "description", "dev", "gallery", "name", "timeout"),
    *("icon", "source"),
}
_THEIR_NAMES = {"mcp": "command", "env_file": "envFile"}


class _Entry(BaseModel):
    """Its other keys are those of `MCPSettings`."""

    model_config = ConfigDict(coerce_numbers_to_str=True, hide_input_in_errors=True)

    command: str | None = None
    args: list[str] | None = None
    url: str | None = None
    serverUrl: str | None = None
    envFile: str | None = None
    type: str | None = None
    transport: str | None = None
    disabled: bool = Field(default=False, strict=True)


def is_a_hosts(entry: object) -> bool:
    return isinstance(entry, dict) and any(
        isinstance(entry.get(key), str) for key in ("command", "url", "serverUrl")
    )


def entries(
    document: Document, key: str, folder: Path
) -> dict[str, tuple[Document, Location, Path]]:
    """Where each server of the list under `key` is written: there, or in a file that it names."""
    at: tuple[str, ...] = (key,)
    if isinstance(given := document.value[key], str):
        path = folder / os.path.expanduser(given)
        document, folder = Document.read(path, comments=True), path.parent
        folder = folder.parent if folder.name in (".vscode", ".cursor") else folder
        places = [(each,) for each in KEYS] + [("mcp", "servers")]
        if not (at := next((p for p in places if _value(document, p) is not None), ())):
            raise document.error((), "it lists no MCP servers under mcpServers or servers")
    if not isinstance(listed := _value(document, at), dict):
        raise document.error(at, "give the servers by name, or the path of a file that lists them")
    # VS Code's gallery gives names such as `owner/server`.
    return {str(name).replace("/", "-"): (document, (*at, name), folder) for name in listed}


def server(
    document: Document, at: Location, folder: Path, more: dict[str, Any]
) -> MCPSettings | None:
    """None if it is disabled. `more` has settings that the config gives it elsewhere."""
    if not is_a_hosts(given := _value(document, at)):
        raise document.error(at, 'give a server its "command" or its "url"')
    given = _with_places(given, folder)
    try:
        entry = _Entry.model_validate(given)
    except ValidationError as error:
        raise document.invalid(at, error) from None
    if entry.disabled:
        return None
    kind = entry.type or entry.transport or "stdio"
    if re.sub("[-_]", "", kind.lower()) not in _TRANSPORTS:
        advice = 'give its streamable HTTP address, which often ends in /mcp, with "type": "http"'
        raise document.error((*at, "type"), f"{kind} is not supported; {advice}")
    url = entry.url or entry.serverUrl
    if entry.command and url:
        raise document.error(at, 'give a "command" or a "url", not both')
    ours = {k: v for k, v in given.items() if k not in {*_Entry.model_fields, *_NOT_OURS}}
    if not re.fullmatch(r"\d{4}-\d\d-\d\d", str(ours.get("version"))):
        ours.pop("version", None)  # VS Code notes that of the server here.
    ours |= {"mcp": url or _command(entry), "env_file": entry.envFile} | more
    try:
        settings = MCPSettings.model_validate({k: v for k, v in ours.items() if v is not None})
    except ValidationError as error:
        raise document.invalid(at, error, _THEIR_NAMES | ({"mcp": "url"} if url else {})) from None
    for key in ("cwd", "env_file"):
        if path := getattr(settings, key):
            setattr(settings, key, folder / os.path.expanduser(path))
    return settings


def _command(entry: _Entry) -> list[str]:
    """Cursor takes a whole command line as the command."""
    command = entry.command or ""
    is_a_line = not entry.args and not os.path.isabs(command) and not set(command) & set("'\"$")
    return [*(command.split() if is_a_line else [command]), *(entry.args or ())]


def _with_places(entry: dict[str, Any], folder: Path) -> Any:
    places = {
        **dict.fromkeys(("workspaceFolder", "workspaceRoot"), str(folder)),
        **dict.fromkeys(("pathSeparator", "/"), os.sep),
        "workspaceFolderBasename": folder.name,
        "userHome": os.path.expanduser("~"),
    }

    def filled(path: tuple[Any, ...], leaf: object) -> object:
        if isinstance(leaf, bool) and path[0] in ("env", "args"):
            return str(leaf).lower()
        if not isinstance(leaf, str | OddNumber):
            return leaf
        return re.sub(r"\$\{([\w/]+)\}", lambda found: places.get(found[1], found[0]), str(leaf))

    return replaced(entry, {path: filled(path, leaf) for path, leaf in leaves(entry)})


def _value(document: Document, at: Location) -> Any:
    value = document.value
    for key in at:
        value = value.get(key) if isinstance(value, dict) else None
    return value
