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
from countermand.agents.http_settings import NAMES_A_VARIABLE
from countermand.agents.mcp.settings import MCPSettings
from countermand.agents.registry import AgentSettings, make_agent
from countermand.agents.settings import AdapterSettings
from countermand.model import limits
from countermand.model.durations import Seconds
from countermand.model.errors import ConfigError
from countermand.model.messages import Objective
from countermand.model.values import Identity
from countermand.settings import yaml_values
from countermand.settings.documents import Document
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
    _webhook_key: str | None = PrivateAttr(default=None)

    def error(self, at: tuple[str | int, ...], message: str) -> ConfigError:
        """An error that names the file, the line and the key."""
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
    return _read(Document.read(path), path.absolute().parent)


def _read(document: Document, folder: Path) -> Config:
    if not isinstance(document.value, dict | None):
        raise document.error((), "a config is a mapping, with keys such as agents")
    # A key with nothing under it is a section whose entries have all been commented out.
    document.value = {k: v for k, v in (document.value or {}).items() if v is not None}
    _refuse_variables(document)
    agents = document.value.get("agents")
    if isinstance(agents, dict):
        document.value["agents"] = {name: _agent(document, name) for name in agents}
    config = document.validate(Config)
    config._document = document
    for section in (*config.agents.values(), config.store, config.gateway):
        for key, value in section:
            if isinstance(value, Path):
                setattr(section, key, folder / os.path.expanduser(value))
    return config


def _refuse_variables(document: Document) -> None:
    """Only a header's value may name one. In a command, it may be meant for a shell."""
    leaves = list(yaml_values.leaves(document.value))
    scripts = {path[:-1] for path, leaf in leaves if leaf in ("-c", "-lc", "-ec")}
    for path, leaf in leaves:
        is_meant = path[-2:-1] == ("headers",) or path[:-1] in scripts
        if isinstance(leaf, str) and not is_meant and (found := NAMES_A_VARIABLE.search(leaf)):
            advice = "write its value, or name a secret with token_env, headers or pass_env"
            raise document.error(path, f"{found[0]} is not expanded here; {advice}")


def _agent(document: Document, name: Any) -> AgentSettings:
    entry, at = document.value["agents"][name], ("agents", name)
    sound = isinstance(name, str) and name.isprintable() and "/" not in name
    if not sound or not 0 < len(name) <= limits.NAME_LENGTH:
        raise document.error(at, "an agent's name must be short text with no '/'; quote a number")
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
