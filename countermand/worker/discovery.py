"""Finds the delegations, activities, workflows, adapters and Temporal plugins in modules."""

import importlib
import inspect
import os
import pkgutil
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, TypeGuard

from temporalio import client, worker

from countermand.adapters import Adapter
from countermand.model import names
from countermand.model.errors import UsageError, describe
from countermand.saga._sdk import activity_name
from countermand.saga.delegation import Delegation
from countermand.worker import integrations
from countermand.worker._sdk import workflow_name

Plugin = client.Plugin | worker.Plugin
Source = str | ModuleType | Delegation[Any, Any] | Callable[..., Any] | Plugin

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


@dataclass
class Found:
    delegations: dict[str, Delegation[Any, Any]] = field(default_factory=dict)
    activities: dict[str, Callable[..., Any]] = field(default_factory=dict)
    adapters: dict[str, type[Adapter]] = field(default_factory=dict)
    workflows: dict[str, type] = field(default_factory=dict)
    """Plain ones, which a delegation may start as children."""
    modules: dict[str, ModuleType] = field(default_factory=dict)
    plugins: list[Plugin] = field(default_factory=list)

    @property
    def client_plugins(self) -> list[client.Plugin]:
        return [each for each in self.plugins if isinstance(each, client.Plugin)]

    @property
    def worker_plugins(self) -> list[worker.Plugin]:
        return [each for each in self.plugins if isinstance(each, worker.Plugin)]

    def add(self, value: object) -> None:
        if isinstance(value, Delegation):
            _keep(self.delegations, "delegations", value.name, value)
            self.scan(sys.modules.get(value.function.__module__))
        elif _is_adapter(value):
            _keep(self.adapters, "adapters", value.kind, value)
        elif isinstance(value, Plugin):
            is_ours = isinstance(value, worker.Plugin) and value.name() == names.PLUGIN
            self.plugins += [] if is_ours or value in self.plugins else [value]
        elif callable(value) and (name := activity_name(value)) is not None:
            _keep(self.activities, "activities", name, value)

    def scan(self, module: ModuleType | None) -> None:
        """Take in a module, and those of the user's own whose names its code can reach."""
        if module is None or module.__name__ in self.modules:
            return
        self.modules[module.__name__] = module
        for value in list(vars(module).values()):
            if isinstance(value, Delegation) or inspect.isroutine(value) or _is_adapter(value):
                self.add(value)
            elif (name := workflow_name(value)) and value.__module__ == module.__name__:
                self.workflows.setdefault(name, value)
            for each in value if type(value) in (list, tuple) else [value]:
                if isinstance(each, Plugin):
                    self.add(each)
            home = (
                inspect.getmodule(value)
                if inspect.isfunction(value) or workflow_name(value)
                else value
            )
            if isinstance(home, ModuleType) and self._is_the_users(home, beside=module):
                self.scan(home)

    def _is_the_users(self, module: ModuleType, beside: ModuleType) -> bool:
        package = module.__name__.partition(".")[0]
        file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
        return package != "countermand" and (
            package == beside.__name__.partition(".")[0]
            or (bool(file) and not file.startswith(_LIBRARIES))
        )


def _is_adapter(value: object) -> TypeGuard[type[Adapter]]:
    return isinstance(value, type) and issubclass(value, Adapter) and "kind" in vars(value)


def discover(sources: Iterable[Source]) -> Found:
    found = Found()
    for source in sources:
        if isinstance(source, str | ModuleType):
            for module in _with_submodules(load(source) if isinstance(source, str) else source):
                found.scan(module)
        elif (
            isinstance(source, Delegation | Plugin) or activity_name(source) or _is_adapter(source)
        ):
            found.add(source)
        else:
            raise UsageError(
                f"{source!r} is no module, delegation, activity, plugin or adapter with a kind"
            )
    code = [each.function for each in found.delegations.values()]
    # Those that are listed come last, so that they have the last word on the data converter.
    found.plugins[:0] = integrations.plugins_for(found.modules, code, found.plugins)
    return found


def find_delegation(target: str) -> tuple[Delegation[Any, Any], ModuleType]:
    """The delegation that `MODULE:NAME` names, and that module."""
    module_name, _, name = target.rpartition(":")
    if not module_name or not name:
        raise UsageError(f"name the delegation as MODULE:NAME, not {target!r}")
    module = load(module_name)
    here = {key: value for key, value in vars(module).items() if isinstance(value, Delegation)}
    for key, delegation in here.items():
        if name in (key, delegation.name):
            return delegation, module
    known = ", ".join(here) or "none; decorate one with @delegation"
    raise UsageError(f"{module_name} has no delegation called {name!r} (it has: {known})")


def load(name: str) -> ModuleType:
    """Import a module, from the current folder first. A path to its file will do."""
    name = os.path.normpath(name).removesuffix(".py").replace(os.sep, ".")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    if not all(name.split(".")):
        raise UsageError(f"give a module below the current folder by its name, not {name!r}")
    try:
        return importlib.import_module(name)
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name
        if missing and f"{name}.".startswith(f"{missing}."):
            raise UsageError(
                f"there is no module {name!r} in {os.getcwd()} or installed; check its name"
            ) from None
        frames = traceback.extract_tb(error.__traceback__)
        own = [each for each in frames if each.filename.startswith(os.getcwd() + os.sep)]
        where = f" ({os.path.relpath(own[-1].filename)}:{own[-1].lineno})" if own else ""
        raise UsageError(f"cannot import {name}{where}: {describe(error)}") from error


def _with_submodules(module: ModuleType) -> list[ModuleType]:
    modules = [module]
    for each in pkgutil.iter_modules(getattr(module, "__path__", ()), f"{module.__name__}."):
        if not each.name.endswith(".__main__"):
            modules += _with_submodules(load(each.name))
    return modules


def _keep(known: dict[str, Any], kind: str, name: str, value: Any) -> None:
    if known.setdefault(name, value) != value:
        first, second = (getattr(v, "function", v).__module__ for v in (known[name], value))
        raise UsageError(f"two {kind} are called {name!r}, in {first} and in {second}; rename one")
