"""One attempt at a node's step, on a worker."""

import asyncio
import contextlib
import functools
import hashlib
import inspect
import json
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool
from langgraph._internal._config import merge_configs
from langgraph._internal._constants import CONFIG_KEY_NODE_ERROR
from langgraph.errors import NodeCancelledError, NodeError, ParentCommand
from langgraph.pregel import Pregel
from langgraph.pregel._retry import _should_retry_on
from langgraph.types import Command
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from countermand import Approval, Effect, NoEffect, UsageError, step_key
from countermand.frameworks.langgraph import approvals, code, comparison, meter, pauses, wire
from countermand.frameworks.langgraph.nodes import Graph, Node, Sources, tool_effect
from countermand.frameworks.langgraph.pauses import Pause
from countermand.frameworks.langgraph.wire import Call
from countermand.frameworks.turns import final_failure

_PAUSED = "it paused to ask a question"

_current: ContextVar["Attempt | None"] = ContextVar("countermand.attempt", default=None)
_on_record: ContextVar[list[Any]] = ContextVar("countermand.on-record")
"""The function of the tool being called, if its call is in the ledger under the tool's name."""


async def run_node(sources: Sources, call: Call) -> dict[str, Any]:
    source = sources.get(call.graph)
    if source is None:
        raise NoEffect(f"this worker has no graph called {call.graph}")
    if source.is_built:
        graph = source.graph
    else:
        graph = await asyncio.to_thread(source.build, call.build)
    if (node := graph.nodes.get(tuple(call.path))) is None:
        raise NoEffect(f"this worker's {call.graph} has no node called {call.path[-1]}")
    return await Attempt(sources, graph, node, call).run()


class Attempt(meter.Meter):
    def __init__(self, sources: Sources, graph: Graph, node: Node, call: Call) -> None:
        self._sources, self._graph, self._node, self._call = sources, graph, node, call
        self._tool = (node.tools or {}).get(call.tool or "")
        self.effect = tool_effect(node.effects, self._tool) if self._tool else node.effect
        self._function = code.function_of(self._tool) if self._tool else node.function
        self._pause = Pause(**wire.unpack(call.resume)) if call.resume else None
        self.earlier = sorted(self._pause.made if self._pause else [], key=lambda e: not e[2])
        """The calls from before the pause that have not been asked for again."""
        self.made = list(self.earlier)
        self.barred = list(call.barred)
        self.results: list[Any] = []
        """That of the `@effect` function of which the step is a call."""
        self._paused: list[BaseException] = []
        self._judged: set[object] = set()
        self._unseen: set[str] = set()
        """The nodes and edges that may act, in the graphs that a read-only node has called."""
        self._has_begun, self._had_no_effect = self._tool is None, False
        is_stated = (call.tool or node.name) in node.effects or Effect.of(
            self._function
        ) is not None
        super().__init__(
            is_retried=self.effect.read_only, may_host_tools=is_stated or not self.effect.read_only
        )

    async def run(self) -> dict[str, Any]:
        meter.limit_retries(self._node.parts)
        meter.current.set(self)
        _current.set(self)
        _on_record.set([])
        try:
            async with self.step.watching_effects(self._watch):
                update = await self._until_cancelled(asyncio.create_task(self._run()))
            if isinstance(update, Pause):
                return self._report_pause(update)
            return self._report(update)
        except ApplicationError:
            raise
        except Exception as error:
            raise self._failure(error) from error.__cause__

    async def _run(self) -> Any:
        node, given = self._node, wire.unpack(self._call.surroundings)
        around, state = self._graph.around(node.path), wire.unpack(self._call.state)
        config = merge_configs(*(each.config for each in around), given["config"])

        async def body(config: Any) -> Any:
            if error := given.get("error"):
                config["configurable"][CONFIG_KEY_NODE_ERROR] = NodeError(
                    error["node"], ApplicationError(error["message"], type=error["type"])
                )
            try:
                return await node.runnable.ainvoke(state, config)
            except Exception as error:
                self.on_tool_error(error)
                raise

        return await pauses.run(
            *(node.name, body, config, self._pause, given["context"]),
            store=next((each.store for each in around if each.store is not None), None),
            timeout=getattr(node.spec, "timeout", None),
        )

    async def _until_cancelled(self, task: asyncio.Task[Any]) -> Any:
        """A cancel waits for a tool, but not for a model that the tool has asked."""
        try:
            while not task.done() and not (self.turns and self.step.cancelling):
                await asyncio.wait([task], timeout=0.1)
        finally:
            self.is_stopped = task.cancel()
            while not task.done():  # A second cancel must not end the step before its node.
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([task])
        if task.cancelled() or isinstance(task.exception(), NodeCancelledError):
            raise ApplicationError("it was stopped", non_retryable=self.step.cancelling)
        return task.result()

    def _report(self, update: Any) -> dict[str, Any]:
        shown = update
        if self._node.tools is not None:
            shown = _shown(self.results[0]) if self.results else wire.tool_result(update)
        result = {"update": wire.pack(update), "shown": None}
        if self.effect.undo or self.effect.irreversible:
            result["shown"] = wire.as_json(shown)
        failure = None if self._node.tools is None else wire.tool_failure(update)
        if failure and self._pause and any(results for _, _, results in self._pause.made):
            # Those calls belong to an earlier step, so only a wider wind-down can undo them.
            why = f"a tool failed after its pause, and what it had done before stands: {failure}"
            raise ApplicationError(why, non_retryable=True)
        failure = failure if self._tool else None
        output = {"result": result, "failure": failure, **self._about(result["update"])}
        if failure and self._had_no_effect:
            raise _no_effect(failure, output)
        return output

    def _report_pause(self, pause: Pause) -> dict[str, Any]:
        pause.made = self.made
        name, before = self._call.tool or self._node.name, self._pause.made if self._pause else []
        entered = self.judge(name, self.effect, self._paused, len(before))
        output: dict[str, Any] = {"pause": wire.pack(vars(pause)), "failure": entered and _PAUSED}
        output |= self._about(output["pause"]) | ({} if entered else {"key": self.step.key})
        if isinstance(entered, NoEffect):
            raise _no_effect(_PAUSED, output)
        return output

    def _about(self, packed: Any) -> dict[str, Any]:
        """All but `barred` is for a resumed run, which gets this output for a call of its own."""
        state = wire.unpack(self._call.state)  # Anew, for the node may have changed its own.
        about = {
            "asked": self._call.asked,
            "ids": comparison.places_of_ids(packed, state),
            "call": self._tool and state["tool_call"]["id"],
        }
        return {"barred": self.barred} | {key: value for key, value in about.items() if value}

    def judge(
        self, name: str, effect: Effect, errors: list[BaseException], made: int
    ) -> Exception | None:
        """How the ledger is to have a call that paused. Raises if it may not be run again.

        It counts as completed if there is work inside it, which would be undone with it otherwise.
        """
        frames = [f for e in errors for f in pauses.frames_of(e) if f[0] not in self._judged]
        self._judged.update(frame for frame, _, _ in frames)
        has_work = any(results for _, _, results in self.made[made:])
        has_work |= any(is_in_graph for _, _, is_in_graph in frames)
        has_work |= isinstance(self._node.runnable, Pregel)
        if effect.read_only:
            return None
        if pauses.has_not_acted(frames):
            return None if has_work else NoEffect(_PAUSED)
        if effect.undo is not None and not has_work:
            return RuntimeError(_PAUSED)
        raise pauses.refusal(name)

    def _failure(self, error: Exception) -> Exception:
        policies = self._node.retry_policies
        is_wanted = not policies or any(_should_retry_on(each, error) for each in policies)
        if self.was_cut or isinstance(error, UsageError) or not is_wanted:
            final = ApplicationError(str(error), type=type(error).__name__, non_retryable=True)
            return final.with_traceback(error.__traceback__)
        return final_failure(error) or error

    # What the node's code calls.

    def on_graph_start(self, graph: Any) -> None:
        if self.effect.read_only and graph is not self._node.runnable:
            own = (each.effects for each in self._sources.values() if each.given is graph)
            graphs = [Graph(graph, effects) for effects in (self._node.effects, *own)]
            for path, node in graphs[0].nodes.items():
                if all(each.nodes[path].may_act_unseen() for each in graphs):
                    self._unseen.add(node.name)

    def on_chain_start(self, serialized: Any, inputs: Any, **about: Any) -> None:
        name = about.get("name") or ""
        metadata = about.get("metadata") or {}
        if name in self._unseen:

            def begin() -> None:
                """Its entry reads `unknown` after a wind-down, and bars another attempt."""

            begin.__name__ = begin.__qualname__ = name
            self.step.recorded(begin, Effect())()
        if (
            "|" in metadata.get("langgraph_checkpoint_ns", "")
            and metadata.get("langgraph_node") == name
        ):
            self.checkpoint()
            effect = self._node.effects[name]
            is_gated = effect.undo or effect.irreversible or effect.approve
            if name in self._node.effects and is_gated:
                raise UsageError(
                    f"{name} was not run: its graph was called inside {self._node.name}, where "
                    "`effects` does not reach a node; put @effect on its function instead"
                )

    def on_tool_error(self, error: BaseException, **_: Any) -> None:
        if pauses.is_pause(error):
            self._paused.append(error)
        self._had_no_effect |= isinstance(error, NoEffect) and error.call is None

    on_chain_error = on_tool_error

    def recording(
        self, tool: BaseTool, input: Any, call_id: Any, run: Callable[[Any], Any]
    ) -> Callable[[], Any]:
        """`run(input)`, made a call that is in the ledger if it is not one already."""
        proceed = functools.partial(run, input)
        is_the_step = tool is self._tool and not self._has_begun
        self._has_begun |= is_the_step
        if not _fits(tool, input, call_id):
            self._had_no_effect |= is_the_step
            return proceed
        if is_the_step:
            return proceed
        self.checkpoint()
        effects = self._sources.effects_for(tool, self._node.effects)
        function, effect = code.function_of(tool), tool_effect(effects, tool)
        given = tool._filter_injected_args(input) if isinstance(input, dict) else {"input": input}
        arguments = wire.as_json(code.with_defaults(function, given))
        is_covered = not effect.is_declared and (self.effect.undo or self.effect.irreversible)
        if self._call.approved == [tool.name, arguments]:
            effect = replace(effect, approve=False)
        elif (is_covered and not effect.approve) or effect is Effect.of(function):
            return proceed

        def changed(now: dict[str, Any]) -> Approval:
            changes = {k: v for k, v in now.items() if k not in arguments or v is not arguments[k]}
            return Approval(wire.as_json(now), wire.as_json(changes))

        def act(**now: Any) -> Any:
            _on_record.set([inspect.unwrap(function)])
            approval = changed(now)
            if not approval.changes:
                return proceed()
            return approvals.told(approval, run(input | approval.changes))

        async def act_async(**now: Any) -> Any:
            _on_record.set([inspect.unwrap(function)])
            approval = changed(now)
            if not approval.changes:
                return await proceed()
            return approvals.told(approval, await run(input | approval.changes))

        def call() -> Any:
            return approvals.as_result(recorded(**arguments), tool.name, call_id)

        async def call_async() -> Any:
            return approvals.as_result(await recorded(**arguments), tool.name, call_id)

        is_async = inspect.iscoroutinefunction(run)
        chosen = act_async if is_async else act
        chosen.__name__ = chosen.__qualname__ = tool.name
        schema = approvals.schema_of(tool) if effect.approve else None
        if not isinstance(input, dict):  # Nothing says which argument it is.
            recorded = self.step.recorded(chosen, effect, schema={"properties": {}})
        else:
            recorded = self.step.recorded(chosen, effect, like=function, schema=schema)
        return call_async if is_async else call

    def _watch(
        self, function: Any, effect: Effect, arguments: Callable[[], Any]
    ) -> "_Watch | None":
        if inspect.unwrap(function) in (on_record := _on_record.get()):
            on_record.clear()
            return None
        return _Watch(self, function.__name__, effect, arguments)


class _Watch:
    """An `@effect` call is made once, however often the node around it pauses."""

    def __init__(
        self, attempt: Attempt, name: str, effect: Effect, arguments: Callable[[], Any]
    ) -> None:
        self._attempt, self._name, self._effect = attempt, name, effect
        self._arguments, self._made = arguments, len(attempt.made)
        self._earlier = list(attempt.earlier)
        config = var_child_runnable_config.get() or {}
        self._place = [config.get("configurable", {}).get("checkpoint_ns"), name]

    @property
    def _digest(self) -> str:
        text = json.dumps([self._name, self._arguments()], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def earlier(self) -> list[Any]:
        attempt = self._attempt
        if attempt.barred and self._digest in attempt.barred:
            raise UsageError(
                f"{self._name} was not run: an earlier call with the same arguments failed, and "
                "may have acted"
            )
        same = [each for each in attempt.earlier if each[0] == self._place]
        for each in same:
            if each[1] == self._digest:
                attempt.earlier.remove(each)
                return list(each[2])
        if any(results for _, _, results in same):
            raise UsageError(
                f"{self._name} was not run: it was called before interrupt(), and now again with "
                "other arguments; move the call, or the interrupt(), into a node of its own"
            )
        return []

    def ended(self, result: Any, error: Exception | None) -> Any:
        attempt, effect = self._attempt, self._effect
        if step_key() == attempt.step.key:  # It is the step itself, which the attempt reports.
            attempt.results.append(result)
            return error or result
        if failure := isinstance(result, ToolMessage | Command) and wire.tool_failure(result):
            error = RuntimeError(failure)
        if not effect.read_only:
            attempt.made.append([self._place, self._digest, [] if error else [result]])
        if error is not None and pauses.is_pause(error):
            return attempt.judge(self._name, effect, [error], self._made)
        if isinstance(error, ParentCommand):
            return None
        if error:  # If it is tried again, what it did before the pause still stands.
            attempt.earlier[:] = self._earlier
        if error and not (effect.read_only or effect.undo or isinstance(error, NoEffect)):
            attempt.barred.append(self._digest)
        return error or _shown(result)


def _shown(result: Any) -> Any:
    return wire.tool_result(result) if isinstance(result, ToolMessage | Command) else result


def _fits(tool: BaseTool, input: Any, call_id: Any) -> bool:
    """A tool whose arguments do not fit fails before it begins."""
    try:
        tool._parse_input(dict(input) if isinstance(input, dict) else input, call_id)
    except ValueError:
        return False
    return True


def _no_effect(why: str, output: dict[str, Any]) -> ApplicationError:
    """The step leaves nothing to undo, and the graph goes on with `output`."""
    return ApplicationError(
        why,
        output,
        type=NoEffect(why).type,
        non_retryable=True,
        category=ApplicationErrorCategory.BENIGN,
    )


@functools.cache
def record_tools() -> None:
    """From now on a tool that any code calls inside a node's step is in the ledger."""
    run, arun = BaseTool.run, BaseTool.arun

    def call(original: Any, tool: BaseTool, input: Any, *args: Any, **kwargs: Any) -> Any:
        def at_once(given: Any) -> Any:
            return original(tool, given, *args, **kwargs)

        async def awaited(given: Any) -> Any:
            return await at_once(given)

        if (attempt := _current.get()) is None:
            return at_once(input)
        chosen = awaited if original is arun else at_once
        return attempt.recording(tool, input, kwargs.get("tool_call_id"), chosen)()

    @functools.wraps(run)
    def sync(self: BaseTool, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        return call(run, self, tool_input, *args, **kwargs)

    @functools.wraps(arun)
    async def later(self: BaseTool, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        return await call(arun, self, tool_input, *args, **kwargs)

    BaseTool.run, BaseTool.arun = sync, later  # type: ignore[method-assign]


def note_graph(graph: Any) -> None:
    if (attempt := _current.get()) is not None:
        attempt.on_graph_start(graph)
