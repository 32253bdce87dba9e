"""Makes the agent that a config entry describes. Each protocol is imported only if it is used."""

import difflib
import inspect
from collections.abc import Iterable
from importlib.metadata import entry_points

from pydantic import BaseModel, ValidationError

from countermand.adapters import Adapter
from countermand.agents.a2a.settings import A2ASettings
from countermand.agents.acp.settings import ACPSettings
from countermand.agents.base import Agent
from countermand.agents.mcp.settings import MCPSettings
from countermand.agents.secrets.scrubber import Scrubber, of_this_process
from countermand.agents.settings import AdapterSettings, add_settings
from countermand.model.errors import ConfigError, describe

AgentSettings = A2ASettings | ACPSettings | MCPSettings | AdapterSettings

ENTRY_POINT = "countermand.adapters"


def make_agent(name: str, settings: AgentSettings, adapters: Iterable[type[Adapter]] = ()) -> Agent:
    """It does no I/O. Raises ConfigError if the entry does not suit its adapter."""
    agent = _made(name, settings, adapters)
    of_this_process.include(agent.scrubber)
    return agent


def _made(name: str, settings: AgentSettings, adapters: Iterable[type[Adapter]]) -> Agent:
    if isinstance(settings, A2ASettings):
        from countermand.agents.a2a.agent import A2AAgent

        return A2AAgent(name, settings)
    if isinstance(settings, ACPSettings):
        from countermand.agents.acp.agent import ACPAgent

        return ACPAgent(name, settings)
    if isinstance(settings, MCPSettings):
        settings.check_extra()
        from countermand.agents.mcp.agent import MCPAgent

        return MCPAgent(settings)
    from countermand.agents.adapter import AdapterCalls
    from countermand.agents.runtime.agent import RemoteAgent

    return RemoteAgent(
        AdapterCalls(make_adapter(_find(settings.kind, adapters), settings), settings)
    )


def make_adapter(kind: type[Adapter], settings: AdapterSettings) -> Adapter:
    model: type[BaseModel] = kind.Settings
    known = {name for key, field in model.model_fields.items() for name in (key, field.alias)}
    if model.model_config.get("extra") is None and (unknown := settings.options.keys() - known):
        has = ", ".join(model.model_fields) or "none"
        raise ConfigError(f"{settings.kind} has no setting {min(unknown)!r} (it has: {has})")
    for method in ("start", "read", "cancel"):
        if not inspect.iscoroutinefunction(inspect.unwrap(getattr(kind, method))):
            raise ConfigError(f"{kind.__name__}.{method} must be `async def`")
    add_settings(scrub := Scrubber(), "", settings.options)
    try:
        add_settings(scrub, "", checked := model.model_validate(settings.options))
        return kind(checked)
    except ValidationError as error:
        raise ConfigError(f"{settings.kind}: {scrub.describe(error)}") from None
    except Exception as error:
        raise ConfigError(f"cannot make a {kind.__name__}: {scrub.describe(error)}") from None


def _find(kind: str, adapters: Iterable[type[Adapter]]) -> type[Adapter]:
    given = {adapter.kind: adapter for adapter in adapters}
    installed = (
        {} if kind in given else {each.name: each for each in entry_points(group=ENTRY_POINT)}
    )
    if kind in installed:
        try:
            given[kind] = installed[kind].load()
        except Exception as error:
            raise ConfigError(f"cannot load {installed[kind].value}: {describe(error)}") from None
    if kind not in given:
        near = difflib.get_close_matches(kind, ["a2a", "acp", "mcp", *given, *installed], 1)
        advice = "import it in a module that is served, or install its package"
        advice = f"did you mean {near[0]}?" if near else advice
        raise ConfigError(f"this worker has no adapter of the kind {kind!r}; {advice}")
    return given[kind]
