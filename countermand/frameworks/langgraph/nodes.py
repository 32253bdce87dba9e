"""The graphs that a worker serves, and what each of their nodes, edges and tools declares."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from langchain_core.runnables.retry import RunnableRetry
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langgraph.graph import StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import RetryPolicy
from temporalio import workflow

from countermand import Effect, UsageError
from countermand.frameworks.langgraph import code, comparison, inert, wire
from countermand.frameworks.langgraph.children import is_child
from countermand.frameworks.tools import Effects

Path = tuple[str, ...]

OPTIONS = frozenset({"execute_in", *inspect.signature(workflow.execute_activity).parameters})
"""The keys in a node's metadata that are for its step."""

_AGENTS = ("langchain.agents.factory", "langgraph.prebuilt.chat_agent_executor")
_MIDDLEWARE = "langchain.agents.middleware."
_DECORATORS = f"{_MIDDLEWARE}types"
_SHELL = f"{_MIDDLEWARE}shell_tool"


@dataclass
class Node:
    """A node that is no subgraph, or the function of a conditional edge."""

    path: Path
    name: str
    runnable: Any
    effects: Effects
    spec: Any = None
    """None for an edge."""

    @functools.cached_property
    def function(self) -> Any:
        return code.function_of(self.runnable)

    @functools.cached_property
    def parts(self) -> list[Any]:
        return code.reachable(self.runnable)

    @functools.cached_property
    def setup(self) -> str | None:
        return comparison.setup_of(self.parts) if self.tools is None else None

    @property
    def options(self) -> dict[str, Any]:
        metadata = getattr(self.spec, "metadata", None) or {}
        return {key: value for key, value in metadata.items() if key in OPTIONS}

    @property
    def retry_policies(self) -> list[Any]:
        given = getattr(self.spec, "retry_policy", None) or ()
        return [given] if isinstance(given, RetryPolicy) else list(given)

    @property
    def tools(self) -> Mapping[str, BaseTool] | None:
        return self.runnable.tools_by_name if isinstance(self.runnable, ToolNode) else None

    @property
    def is_turn(self) -> bool:
        return self.spec is not None and _home(self.function) in _AGENTS

    @functools.cached_property
    def hooks(self) -> dict[str, Any]:
        """By name, the user's functions that run around its turn or its tools, and could act."""
        if self.tools is None and not self.is_turn:
            is_theirs = inspect.ismethod(self.function) and _is_langchains(self.function)
            return code.callbacks(vars(self.function.__self__)) if is_theirs else {}
        kind = "wrap_model_call" if self.is_turn else "wrap_tool_call"
        root = self.function if self.is_turn else code.wrapper_of(self.runnable)
        ends = (BaseTool, ToolNode, Pregel)
        parts = code.reachable(root, lambda v: isinstance(v, ends) or code.is_middleware(v))
        middleware = list(filter(code.is_middleware, parts))
        hooks = {f"{each.name}.{kind}": _users_hook(each, f"a{kind}") for each in middleware}
        if root is not None and not (middleware or self.is_turn):
            hooks[getattr(root, "__name__", kind)] = root
        given = [vars(each) for each in middleware if code.is_librarys(type(each).__module__)]
        own = root if self.is_turn else self.runnable._handle_tool_errors
        return {name: hook for name, hook in hooks.items() if hook} | code.callbacks(own, given)

    @functools.cached_property
    def undeclared_hooks(self) -> list[str]:
        return [
            name
            for name, hook in self.hooks.items()
            if not (self.effects[name].read_only or inert.cannot_act(hook))
        ]

    @functools.cached_property
    def is_local(self) -> bool:
        """Whether it is workflow code, and no step."""
        if self.options.get("execute_in") == "workflow" or self.effects[self.name].in_workflow:
            return True
        if self.spec is not None or self.name in self.effects:
            return False
        return _home(self.function) in _AGENTS or inert.only_computes(self.function)

    @functools.cached_property
    def effect(self) -> Effect:
        """For a `ToolNode`, that of the step in which its middleware runs."""
        if self.tools is not None:
            return Effect(read_only=not self.undeclared_hooks)
        is_safe = (_is_langchains(self.function) or self.is_turn) and not self.undeclared_hooks
        effect = _effect(self.effects, self.name, self.function, is_safe)
        is_awaited = effect.is_declared or self.name in self.effects
        return (
            effect
            if is_awaited and not effect.read_only
            else replace(effect, on_cancel="interrupt")
        )

    def runs_here(self, tool: BaseTool) -> bool:
        return is_child(tool) or self.effects[tool.name].in_workflow

    def undeclared(self) -> list[str]:
        if self.tools is not None:
            steps = [each for each in self.tools.values() if not self.runs_here(each)]
            names = [t.name for t in steps if not tool_effect(self.effects, t).is_declared]
            return names + self.undeclared_hooks
        if self.is_local or self.effect.is_declared:
            return []
        return self.undeclared_hooks or [self.name]

    def may_act_unseen(self) -> bool:
        """Whether it could act, and declares nothing. Its tools have records of their own."""
        if self.tools is not None or self.is_turn:
            return bool(self.undeclared_hooks)
        return bool(self.undeclared()) and not (self.function and inert.cannot_act(self.function))

    def refusal(self) -> str | None:
        """Why a graph that has it cannot be run."""
        if _home(self.function) == _SHELL:
            return (
                "ShellToolMiddleware keeps a process in the state, which cannot go from step to "
                "step; give the agent a tool that calls countermand.run_command"
            )
        if isinstance(self.runnable, RunnableRetry) and isinstance(
            self.runnable.bound, ToolNode | Pregel
        ):
            return (
                f"{self.name} would repeat the calls that had succeeded, with no undo between; "
                "take its with_retry() out, for each call has tries of its own"
            )
        if self.tools is None:
            may_repeat = self.effect.read_only or self.effect.undo
            if self.retry_policies and (self.is_local or not may_repeat):
                return (
                    f"{self.name} has a retry_policy, and only a step that is read-only or has an "
                    "undo may run twice; declare which with @effect, or take the policy out"
                )
            return None
        if self.name in self.effects and self.name not in self.tools:
            return f"effects names the ToolNode {self.name!r}; name its tools instead"
        for tool in self.tools.values():
            if self.runs_here(tool) and self.undeclared_hooks:
                return (
                    f"{self.undeclared_hooks[0]} would run in workflow code around {tool.name}; if "
                    f'it does no I/O, say effects={{"{self.undeclared_hooks[0]}": "read_only"}}'
                )
            if code.wrapper_of(self.runnable) and _has_own_entry(tool):
                return (
                    f"middleware could call {tool.name} unseen; override only _run or _arun in it"
                )
        return None


def tool_effect(effects: Effects, tool: BaseTool) -> Effect:
    function = code.function_of(tool)
    return _effect(effects, tool.name, function, _is_langchains(function))


def _effect(effects: Effects, name: str, function: Any, is_safe: bool) -> Effect:
    if is_safe and name not in effects:
        return Effect(read_only=True)
    effect = effects.of(name, function)
    return replace(effect, read_only=True) if is_safe and not effect.is_declared else effect


def _home(function: Any) -> str:
    """A method belongs to its object's class, which may be the user's subclass."""
    owner = type(function.__self__) if inspect.ismethod(function) else function
    return getattr(owner, "__module__", None) or ""


def _is_langchains(function: Any) -> bool:
    home = _home(function)
    return home.startswith(_MIDDLEWARE) and home not in (_DECORATORS, _SHELL)


def _users_hook(middleware: Any, name: str) -> Any:
    method = getattr(middleware, name)
    if not code.is_librarys(method.__module__):
        return method
    if method.__module__ == _DECORATORS and "<locals>" in method.__qualname__:
        return inspect.getclosurevars(method).nonlocals.get("func", method)
    return None


def _has_own_entry(tool: BaseTool) -> bool:
    entries = ("invoke", "ainvoke", "run", "arun")
    usual = (BaseTool, StructuredTool, Tool)
    return any(getattr(type(tool), e) not in [getattr(k, e) for k in usual] for e in entries)


def edge_path(path: Path, start: str, name: str) -> Path:
    return (*path, f"{start}:{name}")


class Graph:
    """A compiled graph, with its nodes at every depth."""

    def __init__(self, graph: Any, effects: Effects) -> None:
        if isinstance(graph, StateGraph):
            graph = compiled(graph)
        if not isinstance(graph, Pregel):
            raise UsageError(
                f"a graph is a StateGraph or a compiled one, not {type(graph).__name__}"
            )
        self.compiled: Any = graph
        self.effects = effects
        self.graphs: dict[Path, Any] = {(): graph}
        self.nodes = {node.path: node for node in self._nodes_of(graph, ())}

    def _nodes_of(self, graph: Any, path: Path) -> Iterator[Node]:
        if not isinstance(graph, CompiledStateGraph):  # An entrypoint's tasks run in its one step.
            name = next(iter(graph.nodes))
            yield Node((name,), name, graph, self.effects, graph.nodes[name])
            return
        for name, spec in graph.builder.nodes.items():
            if isinstance(spec.runnable, CompiledStateGraph):
                self.graphs[*path, name] = spec.runnable
                yield from self._nodes_of(spec.runnable, (*path, name))
            else:
                yield Node((*path, name), name, spec.runnable, self.effects, spec)
        for start, branches in graph.builder.branches.items():
            for name, branch in branches.items():
                yield Node(edge_path(path, start, name), name, branch.path, self.effects)

    @functools.cached_property
    def tools(self) -> list[BaseTool]:
        """Also those of the agents that its tools and nodes call."""
        return [each for each in code.reachable(self.compiled) if isinstance(each, BaseTool)]

    def names(self) -> set[str]:
        called = (each for each in code.reachable(self.compiled) if isinstance(each, Pregel))
        graphs = (self, *(Graph(each, self.effects) for each in called))
        own = {name for g in graphs for n in g.nodes.values() for name in (n.name, *n.hooks)}
        return own | {tool.name for tool in self.tools}

    def undeclared(self) -> list[str]:
        return list(dict.fromkeys(n for node in self.nodes.values() for n in node.undeclared()))

    def around(self, path: Path) -> list[Any]:
        """The compiled graphs that a node is in, the outermost first."""
        return [self.graphs[path[:depth]] for depth in range(len(path))]


def compiled(builder: Any) -> Any:
    """Compiling changes a builder, and with a default handler of errors it works only once."""
    own = copy_of(builder)
    if not builder.compiled:
        own._node_defaults = builder._node_defaults
    return own.compile()


def copy_of(builder: Any) -> Any:
    own = object.__new__(type(builder))
    vars(own).update(vars(builder))
    own.nodes = {name: replace(spec) for name, spec in builder.nodes.items()}
    own._node_defaults = type(builder._node_defaults)()
    return own


@dataclass
class Source:
    """A graph, or a function that builds one, under the name by which a step finds it."""

    name: str
    given: Any
    effects: Effects = field(default_factory=lambda: Effects(None))
    options: Mapping[str, Any] = field(default_factory=dict)
    """For its steps' activities."""

    @property
    def is_built(self) -> bool:
        return isinstance(self.given, StateGraph | Pregel)

    @functools.cached_property
    def graph(self) -> Graph:
        return Graph(self.given, self.effects)

    def build(self, arguments: str | None) -> Graph:
        """`arguments` are packed."""
        if self.is_built and arguments is not None:
            raise UsageError(
                f"build= is for a function that builds a graph, which {self.name} is not"
            )
        if self.is_built:
            return self.graph
        if inspect.iscoroutinefunction(self.given):
            raise UsageError(
                f"{self.name} builds a graph in workflow code, so it must not be async"
            )
        return Graph(self.given(**wire.unpack(arguments) if arguments else {}), self.effects)


class Sources(dict[str, Source]):
    """All that one worker serves."""

    def add(self, source: Source) -> None:
        if self.setdefault(source.name, source).given is not source.given:
            raise UsageError(f"two graphs are called {source.name!r}; rename one")

    def find(self, wanted: Any) -> Source:
        """A plugin's come first, for they have its `effects`."""
        if isinstance(wanted, str):
            if wanted not in self:
                known = ", ".join(name for name in self if ":" not in name) or "none"
                raise UsageError(
                    f"no SagaPlugin has a graph called {wanted!r} (there are: {known})"
                )
            return self[wanted]
        same = [each for each in self.values() if _is_same(each.given, wanted)]
        same.sort(key=lambda each: (":" in each.name, each.given is not wanted))
        if not same:
            raise UsageError(
                "this graph was not run, for its steps' workers could not find it; put it at the "
                "top of the module, or put there a function that builds it, and write "
                "`await invoke(function, input, build={its arguments})`"
            )
        return same[0]

    def effects_for(self, tool: BaseTool, own: Effects) -> Effects:
        """A sub-agent's tools may be declared in another plugin than that of its caller."""
        others = (s for s in self.values() if s.is_built and s.effects is not own)
        naming = (s for s in others if tool.name in s.effects and tool.name not in own)
        return next((s.effects for s in naming if any(t is tool for t in s.graph.tools)), own)


def _is_same(given: Any, wanted: Any) -> bool:
    """`with_config` and `compile` give other objects, which have the same nodes."""
    if getattr(given, "store", None) is not getattr(wanted, "store", None):
        return False
    return getattr(given, "builder", given) is getattr(wanted, "builder", wanted)
