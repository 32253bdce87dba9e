"""The config file: the agents that delegations may call, and where large values are kept."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, model_validator
from pydantic_core import to_json

from countermand.adapters import Adapter
from countermand.agents.a2a.settings import A2ASettings
from countermand.agents.acp.settings import ACPSettings
from countermand.agents.base import Agent
from countermand.agents.mcp.settings import MCPSettings
from countermand.agents.registry import AgentSettings, make_agent
from countermand.agents.settings import NAMES_A_VARIABLE, AdapterSettings
from countermand.model import limits
from countermand.model.errors import ConfigError
from countermand.model.inputs.durations import Seconds
from countermand.model.messages import Objective
from countermand.model.values import Identity
from countermand.settings import server_lists, yaml_values
from countermand.settings.documents import Document, Location
from countermand.settings.gateway import GatewaySettings

VARIABLE = "COUNTERMAND_CONFIG"
FILE = "countermand.yaml"

_PROTOCOLS: dict[str, Any] = {"a2a": A2ASettings, "acp": ACPSettings, "mcp": MCPSettings}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)


class StoreSettings(Section):
    """With neither a folder nor a bucket, large values are kept in Temporal."""

    folder: Path | None = None
    s3: str | None = Field(default=None, pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")
    """A bucket. Credentials come from the usual AWS variables and files."""
    endpoint: str | None = Field(default=None, pattern=r"^https?://[^@\s]+$")
    region: str | None = None

    @property
    def is_set(self) -> bool:
        return self.folder is not None or self.s3 is not None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.s3 is None and (self.endpoint or self.region):
            raise ValueError("endpoint and region need s3, the name of a bucket")
        return self


class Config(Section):
    agents: dict[str, AgentSettings] = Field(default_factory=dict)
    store: StoreSettings = Field(default_factory=StoreSettings)
    gateway: GatewaySettings = Field(default_factory=GatewaySettings)
    codec: str | None = Field(default=None, pattern=r"^[\w.]+:\w+$")
    """`module:name` of a Temporal `PayloadCodec`, or of a function that returns one."""
    objective: Objective = Field(default_factory=Objective)
    sweep_every: Seconds = 60
    """How often orphans are looked for. With 0, this worker installs no schedule."""
    host: str | None = Field(default=None, min_length=1, max_length=200)
    """Names the workers that share a disk. By default it is the machine's name."""

    _document: Document | None = PrivateAttr(default=None)
    _listed: dict[str, tuple[Document, Location, Path]] = PrivateAttr(default_factory=dict)
    _webhook_key: str | None = PrivateAttr(default=None)

    def error(self, at: tuple[str | int, ...], message: str) -> ConfigError:
        """An error that names the file, the line and the key."""
        if at[:1] == ("agents",) and len(at) > 1 and (listed := self._listed.get(str(at[1]))):
            return listed[0].error((*listed[1], *at[2:]), message)
        if self._document is None:
            return ConfigError(f"config: {'.'.join(map(str, at))}: {message}")
        return self._document.error(at, message)

    def check_agents(self) -> None:
        """Raise unless this process has every variable and file that the agents need."""
        for name, settings in self.agents.items():
            try:
                settings.check()
                settings.check_credentials()
            except ConfigError as error:
                key, _, rest = str(error).partition(": ")
                if key in type(settings).model_fields:
                    raise self.error(("agents", name, key), rest) from None
                raise self.error(("agents", name), str(error)) from None

    def make_agent(
        self, name: str, adapters: Iterable[type[Adapter]] = (), identity: Identity | None = None
    ) -> Agent:
        settings = self.agents[name]
        try:
            bound = settings if identity is None else settings.acting_for(identity, name)
            return make_agent(name, bound, adapters)
        except ConfigError as error:
            raise self.error(("agents", name), str(error)) from None

    def unknown_agent(self, name: str) -> str:
        where = self._document.name if self._document else f"the config ({FILE})"
        known = ", ".join(self.agents) or "none"
        return f"there is no agent called {name!r} in {where} (it has: {known}); add it to agents"


ConfigSource = Config | dict[str, Any] | str | os.PathLike[str] | None


def load(source: ConfigSource = None) -> Config:
    """The config that is given, or named by COUNTERMAND_CONFIG, or in the current folder."""
    if isinstance(source, Config):
        return source
    if isinstance(source, dict):
        return _read(Document("config", to_json(source, indent=1)), Path.cwd())
    path = Path(os.path.expanduser(source or os.environ.get(VARIABLE) or FILE))
    if not (source or os.environ.get(VARIABLE) or path.exists()):
        return Config()
    return _read(Document.read(path, comments=True), path.absolute().parent)


def _read(document: Document, folder: Path) -> Config:
    if not isinstance(document.value, dict | None):
        raise document.error((), "a config is a mapping, with keys such as agents")
    # A key with nothing under it is a section whose entries have all been commented out.
    document.value = {k: v for k, v in (document.value or {}).items() if v is not None}
    _refuse_variables(document)
    servers = _listed_servers(document, folder)
    agents: dict[str, AgentSettings] = {}
    if isinstance(given := document.value.get("agents", {}), dict):
        agents = {name: _agent(document, name) for name in given if name not in servers}
        for name, place in servers.items():
            _check_name(*place[:2], name)
            more = {} if place[1] == ("agents", name) else _more_settings(document, name)
            if server := server_lists.server(*place, more):
                agents[name] = server
        document.value["agents"] = agents
    if document.value.keys() & server_lists.KEYS:
        for key in (*server_lists.KEYS, *server_lists.OF_THE_HOST):
            document.value.pop(key, None)
    config = document.validate(Config)
    config._document, config._listed = document, servers
    for section in (*config.agents.values(), config.store, config.gateway):
        for key, value in section:
            if isinstance(value, Path):
                setattr(section, key, folder / os.path.expanduser(value))
    return config


def _listed_servers(document: Document, folder: Path) -> dict[str, tuple[Document, Location, Path]]:
    """Those in the form that MCP hosts use, with where each is written."""
    servers: dict[str, tuple[Document, Location, Path]] = {}
    agents = document.value.get("agents")
    for name, entry in agents.items() if isinstance(agents, dict) else ():
        if server_lists.is_a_hosts(entry) and not entry.keys() & _PROTOCOLS.keys():
            servers[name] = document, ("agents", name), folder
    for key in filter(document.value.__contains__, server_lists.KEYS):
        for name, place in server_lists.entries(document, key, folder).items():
            if servers.setdefault(name, place) is not place:
                raise place[0].error(place[1], "two servers have this name; rename one")
    return servers


def _more_settings(document: Document, name: str) -> dict[str, Any]:
    more = document.value.get("agents", {}).get(name) or {}
    if not isinstance(more, dict) or more.keys() - (MCPSettings.model_fields.keys() - {"mcp"}):
        why = "a listed MCP server has this name; give only its settings here, or rename one"
        raise document.error(("agents", name), why)
    return more


def _refuse_variables(document: Document) -> None:
    """Only a header or an MCP server may name one. In a command, it may be meant for a shell."""
    leaves = [each for each in yaml_values.leaves(document.value) if not _is_mcp(document, each[0])]
    scripts = {path[:-1] for path, leaf in leaves if leaf in ("-c", "-lc", "-ec")}
    for path, leaf in leaves:
        is_meant = path[-2:-1] == ("headers",) or path[:-1] in scripts
        if isinstance(leaf, str) and not is_meant and (found := NAMES_A_VARIABLE.search(leaf)):
            advice = "write its value, or name a secret with token_env, headers or pass_env"
            raise document.error(path, f"{found[0]} is not expanded here; {advice}")


def _is_mcp(document: Document, path: Location) -> bool:
    if path[0] != "agents" or len(path) < 3:
        return path[0] in (*server_lists.KEYS, *server_lists.OF_THE_HOST)
    entry = document.value["agents"][path[1]]
    return path[2] in ("mcp", "env") if "mcp" in entry else server_lists.is_a_hosts(entry)


def _check_name(document: Document, at: Location, name: Any) -> None:
    sound = isinstance(name, str) and name.isprintable() and "/" not in name
    if not sound or not 0 < len(name) <= limits.NAME_LENGTH:
        raise document.error(at, "an agent's name must be short text with no '/'; quote a number")


def _agent(document: Document, name: Any) -> AgentSettings:
    entry, at = document.value["agents"][name], ("agents", name)
    _check_name(document, at, name)
    keys = entry.keys() if isinstance(entry, dict) else set()
    if len(protocols := keys & _PROTOCOLS.keys()) == 1:
        settings: AgentSettings = document.validate(_PROTOCOLS[protocols.pop()], *at)
        return settings
    kinds = keys - (AdapterSettings.model_fields.keys() - {"kind", "options"})
    if len(kinds) != 1 or not isinstance(entry[kind := min(kinds)], dict | None):
        raise document.error(
            at,
            "give one of `a2a: URL`, `acp: [command]`, `mcp: URL` or `mcp: [command]`, "
            "or an adapter's `KIND: {settings}`",
        )
    options = entry.pop(kind) or {}
    entry |= {"kind": kind, "options": options}
    return document.validate(AdapterSettings, *at)
