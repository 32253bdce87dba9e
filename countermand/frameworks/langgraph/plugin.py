"""Gives a worker its graphs, and the activity that runs their nodes."""

import contextlib
import functools
import importlib
import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

from langgraph.graph import StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.pregel import Pregel
from temporalio import activity
from temporalio.plugin import SimplePlugin
from temporalio.worker import (
    ExecuteWorkflowInput,
    Interceptor,
    ReplayerConfig,
    WorkerConfig,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
)
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from countermand import Effect, UsageError
from countermand.frameworks.langgraph import attempts, code, running, wire
from countermand.frameworks.langgraph.nodes import Node, Source, Sources
from countermand.frameworks.langgraph.wire import Call
from countermand.frameworks.tools import ByTool, Effects

_PACKAGES = ("langchain", "langgraph", "langsmith", "numpy", "openai", "anthropic")
_THEIR_CLIENTS = ("httpx", "httpcore", "truststore")

logger = logging.getLogger(__name__)


class SagaPlugin(SimplePlugin):
    """Names graphs, or functions that build them, and declares their effects.

    `effects` is by the names of tools, nodes and edges' functions, at any depth.
    `default_activity_options` are those of `workflow.execute_activity`.

    - A node may take ten minutes. A cancel interrupts it if it is read-only or declares nothing.
      With `Effect(in_workflow=True)` it is workflow code.
    - `wrap_tool_call` middleware runs in a step called `tools`. Each call that it really makes is a
      step of its own, and is repeated only after its undo.
    - A node's `timeout`, `error_handler` and `retry_policy` work as in LangGraph. A handler gets an
      `ApplicationError` whose `type` is the class's name.
    - A `ToolMessage` with `status="error"` is a failure, and is undone before the model hears of
      it. An exception that no handler or middleware catches ends the run.
    - A model that is made inside a node keeps its client's own retries.
    """

    def __init__(
        self,
        graphs: Mapping[str, Any],
        *,
        effects: ByTool | None = None,
        default_activity_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__("countermand.langgraph")
        declared, options = Effects(effects), default_activity_options or {}
        self.sources = [Source(name, each, declared, options) for name, each in graphs.items()]
        self._announced = [each for each in self.sources if each.is_built]
        for each in self.sources:
            if not (each.is_built or inspect.isroutine(each.given)):
                raise UsageError(f"{each.name} is no graph, nor a function that builds one")
        if effects and all(each.is_built for each in self.sources):
            declared.check({name for each in self.sources for name in each.graph.names()})

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        served, is_first = self._configure(config)
        own = [served.run_node] if is_first else []
        for source in self._announced:
            graph = source.graph
            Effects(None).name_undeclared(source.name, dict.fromkeys(graph.undeclared()))
            if graph.compiled.checkpointer:
                logger.warning("%s: in a delegation, a thread lasts only for one run", source.name)
            if ":" not in source.name:
                nodes = [n for n in graph.nodes.values() if n.spec and len(n.path) == 1]
                own += [_old_activity(served, source, node) for node in nodes]
        config["activities"] = [*(config.get("activities") or ()), *own]
        attempts.record_tools()
        return config

    def configure_replayer(self, config: ReplayerConfig) -> ReplayerConfig:
        self._configure(config)
        return config

    def _configure(self, config: WorkerConfig | ReplayerConfig) -> tuple["_Served", bool]:
        """However many plugins a worker has, it has one list of graphs."""
        interceptors = config.get("interceptors") or ()
        earlier = next((each for each in interceptors if isinstance(each, _Served)), None)
        served = earlier or _Served()
        for source in self.sources:
            served.sources.add(source)
        if earlier is None:
            config["interceptors"] = [*interceptors, served]
        _import_providers()
        if isinstance(runner := config.get("workflow_runner"), SandboxedWorkflowRunner):
            packages = {name.partition(".")[0] for name in list(sys.modules)}
            theirs = [name for name in packages if name.startswith(_PACKAGES + _THEIR_CLIENTS)]
            restrictions = runner.restrictions.with_passthrough_modules(*theirs)
            config["workflow_runner"] = replace(runner, restrictions=restrictions)
        running.redirect_graphs()
        return served, earlier is None


def _import_providers() -> None:
    """A model that is named by a string would have its package imported in workflow code."""
    table = getattr(sys.modules.get("langchain.chat_models.base"), "_BUILTIN_PROVIDERS", {})
    for module, *_ in table.values():
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    if openai := sys.modules.get("openai"):
        _warm_up(openai)


@functools.cache
def _warm_up(openai: ModuleType) -> None:
    """Its first client reads files, which the sandbox forbids."""
    with openai.OpenAI(api_key="unused") as client:
        client.platform_headers()


class _Served(Interceptor):
    def __init__(self) -> None:
        self.sources = Sources()

    @activity.defn(name=wire.ACTIVITY)
    async def run_node(self, call: dict[str, Any]) -> dict[str, Any]:
        return await attempts.run_node(self.sources, Call(**call))

    def workflow_interceptor_class(
        self, input: WorkflowInterceptorClassInput
    ) -> type[WorkflowInboundInterceptor]:
        sources = self.sources

        class Inbound(WorkflowInboundInterceptor):
            async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
                running.current.set(running.Run(sources))
                return await super().execute_workflow(input)

        return Inbound


def _old_activity(served: _Served, source: Source, node: Node) -> Callable[..., Any]:
    """A run that 0.2.0 began has a type of activity for each node, and may have one pending."""

    @activity.defn(name=f"{source.name}.{node.name}")
    async def run(call: dict[str, Any]) -> dict[str, Any]:
        if "args" in call:
            state, given = call["args"][0], call["langgraph_config"]
            config = {"metadata": given.get("metadata") or {}}
            surroundings = wire.pack({"config": config, "context": given.get("context")})
            tool = node.tools and wire.unpack(state)["tool_call"]["name"]
            call = vars(Call(source.name, [node.name], state, surroundings, tool=tool or None))
        return await served.run_node(call)

    return run


def plugins_for(
    modules: Mapping[str, ModuleType], values: Sequence[Any], listed: Sequence[Any]
) -> list[Any]:
    """Serves the graphs at the top of these modules, and any function there that may build one."""
    plugin = SagaPlugin(dict(_candidates(modules)))
    named = [s for each in listed if isinstance(each, SagaPlugin) for s in each.sources]
    built, plugin._announced = plugin._announced, []
    # By builder: the graph that has it inside, or that it is.
    owners = {_key(part): s for s in built for part in code.reachable(s.given)[1:]}
    owners |= {_key(part): s for s in named for part in code.reachable(s.given)}
    for source in built:
        if owner := owners.get(_key(source.given)):
            source.effects, source.options = owner.effects, owner.options
        elif isinstance(source.given, Pregel):  # A builder may be unfinished.
            owners[_key(source.given)] = source
            plugin._announced.append(source)
    return [plugin]


def _key(graph: Any) -> int:
    return id(graph.builder if isinstance(graph, CompiledStateGraph) else graph)


def _candidates(modules: Mapping[str, ModuleType]) -> Iterator[tuple[str, Any]]:
    for home, module in modules.items():
        for name, value in list(vars(module).items()):
            is_own = inspect.isfunction(value) and value.__module__ in modules
            if isinstance(value, StateGraph | Pregel) or (is_own and not Effect.of(value)):
                yield f"{home}:{name}", value
            elif type(value) in (list, tuple, dict):
                for key, each in value.items() if type(value) is dict else enumerate(value):
                    if isinstance(each, StateGraph | Pregel):
                        yield f"{home}:{name}[{key}]", each
