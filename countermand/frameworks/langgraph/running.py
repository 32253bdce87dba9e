"""Runs a graph in a delegation, as a copy whose nodes start steps."""

import asyncio
import contextlib
import functools
import random
import sys
import uuid
from collections.abc import AsyncIterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

from langchain_core.runnables import RunnableConfig
from langgraph._internal._runnable import RunnableCallable
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint
from langgraph.graph import message
from langgraph.graph.state import CompiledStateGraph
from langgraph.pregel import Pregel, _messages
from temporalio import workflow

from countermand import UsageError, current_saga
from countermand.frameworks.langgraph import comparison, messages, nodes, pauses, questions, wire
from countermand.frameworks.langgraph.attempts import note_graph
from countermand.frameworks.langgraph.nodes import Graph, Node, Path, Sources
from countermand.frameworks.langgraph.steps import Steps
from countermand.frameworks.tools import saga_if_any

STEPS_PATCH = "countermand.graph-steps"

_THREADS = (
    "get_state",
    "aget_state",
    "update_state",
    "aupdate_state",
    "get_state_history",
    "aget_state_history",
)

_copies: WeakSet[Any] = WeakSet()
"""The builders of the graphs whose nodes start steps."""


@dataclass
class Run:
    """What one workflow keeps about graphs."""

    sources: Sources
    savers: dict[int, InMemorySaver] = field(default_factory=dict)
    ids: random.Random | None = None


current: ContextVar[Run | None] = ContextVar("countermand.graphs", default=None)


async def invoke(
    graph: Any,
    input: Any,
    config: Any = None,
    *,
    build: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Run a graph inside a delegation, and give its last state.

    `graph` is one at the top of a module, or its name in a `SagaPlugin`, or a function there that
    builds one from the arguments in `build`. `options` are those of the graph's own `ainvoke`.
    """
    state = input
    async for latest in _stream(graph, input, config, build, stream_mode="values", **options):
        state = latest
    return state


async def _stream(
    wanted: Any, input: Any, config: Any = None, build: Any = None, **options: Any
) -> AsyncIterator[Any]:
    saga = current_saga()
    modes = options.get("stream_mode") or ()
    if "custom" in ([modes] if isinstance(modes, str) else modes):
        raise UsageError("a step cannot write to a graph's stream; use current_step().emit")
    gates = options.pop("interrupt_before", None), options.pop("interrupt_after", None)
    app = _prepared(wanted, config, build, *gates)
    record = messages.Record(input)
    chunks: Any = pauses.astream(app, input, record.config(config), **options)
    loop = asyncio.get_running_loop()

    async def close() -> None:
        await chunks.aclose()

    with record.messages:
        try:
            async for chunk in chunks:
                with record.messages.paused():
                    yield chunk
        except GeneratorExit:
            # After a `break`, Python closes this where nothing can be awaited.
            if workflow.in_workflow() and asyncio.get_running_loop() is loop:
                asyncio.create_task(close())  # noqa: RUF006 (Temporal's loop keeps its tasks.)
            raise
        except Exception:
            if saga.cancelling:  # LangGraph makes an error of a cancel that it did not ask for.
                raise asyncio.CancelledError from None
            raise


def _prepared(wanted: Any, config: Any, build: Any, before: Any = None, after: Any = None) -> Any:
    if (run := current.get()) is None:
        raise UsageError("this worker serves no graph; give its Worker a SagaPlugin")
    wanted = _outside_sandbox(run.sources, wanted)
    source, packed = run.sources.find(wanted), None if build is None else wire.pack(build)
    # A model's client reads the clock and the environment as it is made.
    with workflow.unsafe.sandbox_unrestricted(), workflow.unsafe.imports_passed_through():
        graph = source.build(packed)
        steps = Steps(source, graph, packed, is_old=not workflow.patched(STEPS_PATCH))
        like = wanted if isinstance(wanted, Pregel) else graph.compiled
        if not steps.is_old:
            _check(graph, like)
            run.ids = run.ids or random.Random(workflow.uuid4().int)
        app = _copy(steps, like, (), before, after)
    thread = {
        **(like.config or {}).get("configurable", {}),
        **(config or {}).get("configurable", {}),
    }
    if like.checkpointer and "thread_id" in thread and not steps.is_old:
        key = id(like.checkpointer) if source.is_built else id(source)
        app.checkpointer = run.savers.setdefault(key, InMemorySaver(serde=wire.SERIALIZER))
    return app


def _outside_sandbox(sources: Sources, wanted: Any) -> Any:
    """The sandbox has its own copy of a script that serves itself, and so of its graphs."""
    for name, value in getattr(sys.modules.get("__temporal_main__"), "__dict__", {}).items():
        if value is wanted and f"__main__:{name}" in sources:
            return sources[f"__main__:{name}"].given
    return wanted


def _check(graph: Graph, like: Any) -> None:
    for each in (like, *graph.graphs.values()):
        if not isinstance(each.checkpointer, InMemorySaver | bool | None):
            raise UsageError(
                f"a delegation's code cannot use a {type(each.checkpointer).__name__}; compile the "
                "graph without it, for the run is durable, and give it earlier messages as input"
            )
        if each.cache is not None:
            raise UsageError(
                "a replay could not rely on a graph's cache; compile it without cache="
            )
        if any(
            "previous" in getattr(node.bound, "func_accepts", ()) for node in each.nodes.values()
        ):
            raise UsageError("an entrypoint's `previous` is not kept; pass that as its input")
    for path in filter(None, graph.graphs):
        if path[-1] in graph.effects:
            raise UsageError(f"effects names the subgraph {path[-1]!r}; name its nodes instead")
    for node in graph.nodes.values():
        if why := node.refusal():
            raise UsageError(why)


def _copy(steps: Steps, graph: Any, path: Path, before: Any = None, after: Any = None) -> Any:
    all_nodes = steps.graph.nodes
    if not isinstance(graph, CompiledStateGraph):
        node = next(iter(all_nodes.values()))

        async def whole(input: Any, config: RunnableConfig) -> Any:
            return await steps.run(node, input, config)

        return entrypoint(context_schema=graph.context_schema)(whole)
    before, after = before or graph.interrupt_before_nodes, after or graph.interrupt_after_nodes
    builder = nodes.copy_of(graph.builder)
    for name, spec in builder.nodes.items():
        gates = before == "*" or name in before, after == "*" or name in after
        if (*path, name) in steps.graph.graphs:
            if spec.retry_policy:
                raise UsageError(f"the subgraph {name} has a retry_policy; give that to its nodes")
            inner = _copy(steps, spec.runnable, (*path, name))
            spec.runnable = _gated(steps, name, inner.ainvoke, *gates) if any(gates) else inner
        else:
            node = all_nodes[*path, name]
            spec.runnable = _gated(steps, name, functools.partial(steps.run, node), *gates, node)
        spec.metadata = {k: v for k, v in (spec.metadata or {}).items() if k not in nodes.OPTIONS}
        spec.retry_policy = None
        spec.timeout = spec.timeout if (*path, name) in steps.graph.graphs else None
    builder.branches = {
        start: {
            name: branch._replace(
                path=_gated(
                    steps,
                    name,
                    functools.partial(steps.run, all_nodes[nodes.edge_path(path, start, name)]),
                )
            )
            for name, branch in branches.items()
        }
        for start, branches in builder.branches.items()
    }
    _copies.add(builder)
    inherits = graph.checkpointer if path and isinstance(graph.checkpointer, bool) else None
    app = builder.compile(inherits, name=graph.name)
    app.step_timeout = graph.step_timeout
    return app.with_config({k: v for k, v in (graph.config or {}).items() if k != "callbacks"})


def _gated(
    steps: Steps,
    name: str,
    run: Any,
    before: bool = False,
    after: bool = False,
    node: Node | None = None,
) -> RunnableCallable:
    async def gated(state: Any, config: RunnableConfig) -> Any:
        if before:
            what = name
            if node is not None and node.tools is not None:
                calls = node.runnable._parse_input(state)[0]
                what = " and ".join(f"{c['name']} with {questions.shown(c['args'])}" for c in calls)
            await steps.approve(f"Run {what}?")
        update = await run(state, config)
        if after:
            await steps.approve(f"Go on after {name}?")
        return update

    # As a partial, for LangGraph reads a function's source to look for subgraphs.
    return RunnableCallable(None, functools.partial(gated), name=name, trace=False)


@functools.cache
def redirect_graphs() -> None:
    """From now on a graph's own methods, in a delegation's code, never run its nodes there."""

    def is_users(graph: Any) -> bool:
        if not (workflow.in_workflow() and current.get() and saga_if_any()):
            return False
        return getattr(graph, "builder", graph) not in _copies and not _is_temporals(graph)

    def redirect(name: str, instead: Any) -> None:
        original = getattr(Pregel, name)

        @functools.wraps(original)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if name.endswith("stream"):
                note_graph(self)
            return (instead if is_users(self) else original)(self, *args, **kwargs)

        setattr(Pregel, name, method)

    def refuse(*_: Any, **__: Any) -> None:
        raise UsageError("a delegation's code cannot block; write `await graph.ainvoke(input)`")

    def on_copy(name: str, graph: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(_prepared(graph, config, None), name)(config, *args, **kwargs)

    redirect("astream", _stream)
    redirect("stream", refuse)
    for name in _THREADS:
        redirect(name, functools.partial(on_copy, name))
    for module in (message, _messages):
        vars(module)["uuid"] = SimpleNamespace(**{**vars(uuid), "uuid4": _message_id})


def _is_temporals(graph: Any) -> bool:
    """Temporal's own plugin has made activities of its nodes, or of its tasks."""
    homes = [
        getattr(getattr(n.bound, "afunc", None), "__module__", "") for n in graph.nodes.values()
    ]
    if any(str(each).startswith("temporalio.") for each in homes):
        return True
    with contextlib.suppress(ImportError):
        from temporalio.langgraph._interceptor import _workflow_entrypoints

        return graph in _workflow_entrypoints.get(workflow.info().run_id, {}).values()
    return False


def _message_id() -> uuid.UUID:
    """A step's result may name a message by its id, so a replay must give it the same."""
    run = current.get()
    return comparison.message_id(run.ids) if run and run.ids else uuid.uuid4()
