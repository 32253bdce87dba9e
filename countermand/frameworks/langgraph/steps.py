"""What stands for a node in the workflow: it starts the node's steps, and asks its questions."""

import asyncio
import copy
import inspect
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph._internal._constants import CONFIG_KEY_NODE_ERROR, CONFIG_KEY_RUNTIME
from langgraph._internal._runnable import RunnableCallable
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt import ToolNode
from langgraph.types import Interrupt
from langsmith._runtime_overrides import get_runtime_overrides, set_runtime_overrides
from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from countermand import Approval, Effect, Messages, UsageError, current_saga
from countermand.frameworks.langgraph import approvals, code, comparison, pauses, questions, wire
from countermand.frameworks.langgraph.nodes import Graph, Node, Source, tool_effect
from countermand.frameworks.langgraph.pauses import Pause
from countermand.frameworks.langgraph.wire import Call
from countermand.frameworks.tools import ATTEMPTS, Effects
from countermand.frameworks.turns import TURN_RETRIES, TURN_TIMEOUT

QUESTIONS_PATCH = "countermand.graph-questions"

MAX_SILENCE = 60.0
"""A step has ten minutes, since any node may ask a model. A dead worker's is given up sooner."""

_CONFIG = ("tags", "metadata", "recursion_limit", "max_concurrency")


@dataclass
class Steps:
    """Of one invocation of a graph."""

    source: Source
    graph: Graph
    build: str | None
    is_old: bool
    """Version 0.2.0 began the run, whose history has other activities."""
    _asking: asyncio.Lock = field(default_factory=asyncio.Lock)
    _barred: list[str] = field(default_factory=list)
    _old_results: dict[tuple[str, str], Any] = field(default_factory=dict)

    async def approve(self, question: str) -> None:
        if workflow.patched(QUESTIONS_PATCH):
            async with self._asking:
                await current_saga().approve(question)

    async def run(self, node: Node, state: Any, config: Any) -> Any:
        if node.is_local or (self.is_old and node.spec is None):
            if node.name in node.effects and not self.is_old:
                if await _is_skipped(node, node.effects, wire.as_json(state), None):
                    return {}
                async with node.effects.call(node.name, wire.as_json(state), None):
                    pass
            return await self._here(node, partial(_call_here, node.runnable, state), config)
        if node.tools is not None:
            return await self._call_tools(node, state, config)
        call = self._call(node, state, config)
        arguments = _arguments_of(node.function, state) if Effect.of(node.function) else state
        is_needed = node.effect.approve or not node.effect.read_only
        arguments = wire.as_json(arguments) if is_needed else None
        if is_needed and node.effect.undo is None:  # A resumed run must know it for the same.
            ids = comparison.generated_ids(state)
            arguments = json.loads(comparison.numbered(json.dumps(arguments).encode(), ids))
        is_cached = self.is_old and (node.name, call.state) in self._old_results
        effects = Effects({node.name: node.effect})
        if not is_cached and await _is_skipped(node, effects, arguments, node.function):
            return {}
        step = partial(self._step, node, call, node.name, node.effect, arguments, node.function)
        if not self.is_old or "config" in node.runnable.func_accepts:
            return await step()
        if (key := (node.name, call.state)) not in self._old_results:  # Its plugin had a cache.
            self._old_results[key] = await step()
        return self._old_results[key]

    async def _call_tools(self, node: Node, input: Any, config: Any) -> Any:
        """One step for each call, so that each has its own undo and is never repeated."""
        tools: ToolNode = node.runnable
        calls, input_type = tools._parse_input(input)
        state = tools._extract_state(input, config)
        has_middleware = bool(code.wrapper_of(tools) or node.undeclared_hooks) and not self.is_old

        async def one(call: Any) -> Any:
            name, tool = call["name"], tools.tools_by_name.get(call["name"])
            alone = {"__type": "tool_call_with_context", "tool_call": call, "state": state}
            if tool is None and not has_middleware:  # The node tells the model so.
                return await tools.ainvoke(alone, config)
            if tool is None:
                return await self._through_middleware(node, None, alone, config, None)
            is_here, function = node.runs_here(tool), code.function_of(tool)
            effects = node.effects if is_here else Effects({name: tool_effect(node.effects, tool)})
            approval = Approval(None)
            if effects.of(name, function).approve:
                # Here, for a step could wait for a person only until its time-out.
                approval = await effects.approval(
                    *(name, wire.as_json(code.with_defaults(function, call["args"]))),
                    *(function, approvals.schema_of(tool)),
                    has_activity=not (is_here or has_middleware),
                )
            if approval.declined:
                return approvals.as_result(approval.declined, name, call["id"])
            if approval.changes:
                changed = {key: approval.arguments[key] for key in approval.changes}
                alone["tool_call"] = {**call, "args": call["args"] | changed}
            return approvals.told(approval, await as_approved(tool, alone, approval))

        async def as_approved(tool: Any, alone: dict[str, Any], approval: Approval) -> Any:
            call = alone["tool_call"]
            name = call["name"]
            if node.runs_here(tool):
                async with node.effects.call(name, call["args"], None):
                    here = partial(_only_local_tools(node).ainvoke, alone)
                    # Middleware could change the call, and the function must then ask for itself.
                    is_covered = approval.was_asked or not has_middleware
                    with approval.covering(code.function_of(tool) if is_covered else None):
                        return await self._here(node, here, config)
            if has_middleware:
                return await self._through_middleware(node, tool, alone, config, approval)
            takes, function = tools._injected_args.get(name), code.function_of(tool)
            if type(tools) is ToolNode and takes and not (takes.state or takes.runtime):
                alone["state"] = {}
            step = replace(self._call(node, alone, config), tool=name)
            effect, arguments = (
                tool_effect(node.effects, tool),
                code.with_defaults(function, call["args"]),
            )
            try:
                return await self._step(node, step, name, effect, arguments, function)
            except UsageError as error:  # It was refused, and the model may do better.
                return ToolMessage(
                    f"Error: {error}", name=name, tool_call_id=call["id"], status="error"
                )

        async def recorded(call: Any) -> Any:
            tool = tools.tools_by_name.get(call["name"])
            function = None if tool is None else code.function_of(tool)
            with Messages.call(call["id"], call["name"], call["args"], function) as record:
                update = await one(call)
                record.result = wire.tool_result(update)
                record.failed = wire.tool_failure(update) is not None
                return update

        updates = await asyncio.gather(*map(recorded, calls))
        return tools._combine_tool_outputs(
            [o for u in updates for o in wire.outputs(u)], input_type
        )

    async def _through_middleware(
        self, node: Node, tool: Any, alone: Any, config: Any, approval: Approval | None
    ) -> Any:
        """Middleware may change or repeat a call, so the step records those really made."""
        call, effect = self._call(node, alone, config), node.effect
        if tool is not None:
            effect = replace(effect, timeout=tool_effect(node.effects, tool).timeout)
        if approval is not None and approval.was_asked:
            call.approved = [tool.name, approval.arguments]
        return await self._step(node, call, node.name, effect, None, None)

    def _call(self, node: Node, state: Any, config: Any) -> Call:
        given = config["configurable"]
        surroundings = {
            "config": self._sent(node, config),
            "context": given[CONFIG_KEY_RUNTIME].context,
        }
        if failed := given.get(CONFIG_KEY_NODE_ERROR):
            cause = getattr(failed.error, "cause", None) or failed.error
            message, kind = getattr(cause, "message", str(cause)), getattr(cause, "type", None)
            surroundings["error"] = {"node": failed.node, "message": message, "type": str(kind)}
        packed = wire.pack(state), wire.pack(surroundings)
        with workflow.unsafe.sandbox_unrestricted(), workflow.unsafe.imports_passed_through():
            return Call(self.source.name, list(node.path), *packed, self.build, setup=node.setup)

    def _sent(self, node: Node, config: Any) -> dict[str, Any]:
        """What the graph was given by `with_config` may be secret, and each worker has it."""
        sent = {key: config[key] for key in _CONFIG if config.get(key) is not None}
        for part in ("configurable", "metadata"):
            known = [(each.config or {}).get(part, {}) for each in self.graph.around(node.path)]
            sent[part] = {
                key: value
                for key, value in config.get(part, {}).items()
                if not key.startswith(("__", "checkpoint_"))
                and not any(key in each and each[key] is value for each in known)
            }
        return sent

    async def _step(
        self, node: Node, call: Call, name: str, effect: Effect, arguments: Any, function: Any
    ) -> Any:
        options: dict[str, Any] = {
            "start_to_close_timeout": _timeout(node),
            "retry_policy": _retries(node),
        }
        options |= (given := {**self.source.options, **node.options})
        has_own_time = any(key.endswith("_to_close_timeout") for key in given) or _own_timeout(node)
        options.pop("execute_in", None)
        activity = f"{self.source.name}.{node.name}" if self.is_old else wire.ACTIVITY

        async def start() -> Any:
            call.barred = self._barred
            return await workflow.execute_activity(activity, vars(call), **options)

        while True:
            try:
                output = await Effects({name: effect}).run(
                    *(name, arguments, "*", start, wire.RESULT_KEY),
                    function=function,
                    failure_in=lambda output: output.get("failure"),
                    attempts=getattr(_policy(node), "max_attempts", ATTEMPTS),
                    max_silence=None if self.is_old or has_own_time else MAX_SILENCE,
                )
            except ActivityError as error:
                if (output := _output_in(error)) is None:
                    raise
            self._barred += [each for each in output.get("barred", ()) if each not in self._barred]
            await self._ask_as_before(name, call, output.get("asked", []))
            if result := output.get("result"):
                return _unpacked(result["update"], output, call)
            if not output.get("pause"):  # That of 0.2.0, which ended the graph.
                raise GraphInterrupt(
                    [Interrupt(e["value"], e["id"]) for e in output["langgraph_interrupts"]]
                )
            pause = Pause(**_unpacked(output["pause"], output, call))
            await self._ask(name, pause)
            call.resume, call.asked = wire.pack(vars(pause)), [*call.asked, _questions_of(pause)]
            call.after = output.get("key", call.after)

    async def _ask_as_before(self, name: str, call: Call, asked: list[str]) -> None:
        """A reused output may be from after pauses, and holds only with the answers to those."""
        for packed in asked[len(call.asked) :]:
            await self._ask(name, pause := Pause(**wire.unpack(packed)))
            call.asked = [*call.asked, _questions_of(pause)]
        if asked and [*map(_answers_in, asked)] != [*map(_answers_in, call.asked)]:
            raise ApplicationError(
                f"{name} ran with another answer before the resume", non_retryable=True
            )

    async def _ask(self, name: str, pause: Pause) -> None:
        async with self._asking:  # With one question open, an answer need not say which it is for.
            pause.answers = await questions.answers(current_saga(), name, pause)

    async def _here(self, node: Node, body: Callable[[Any], Awaitable[Any]], config: Any) -> Any:
        if self.is_old or (node.spec is None and node.name not in node.effects):
            return await body(config)

        async def checked(config: Any) -> Any:
            try:
                return await body(config)
            except GraphInterrupt as error:
                if pauses.has_not_acted(pauses.frames_of(error)):
                    raise
                raise UsageError(
                    f"{node.name} runs in the workflow, and would run again after its interrupt(); "
                    "write `await current_saga().ask(...)` instead"
                ) from None

        context, pause = config["configurable"][CONFIG_KEY_RUNTIME].context, None
        own = {
            k: v
            for k, v in config["configurable"].items()
            if not k.startswith(("__", "checkpoint_"))
        }
        alone = {**{key: config[key] for key in _CONFIG if key in config}, "configurable": own}
        while isinstance(
            pause := await pauses.run(node.name, checked, alone, pause, context), Pause
        ):
            await self._ask(node.name, pause)
        return pause


async def _is_skipped(node: Node, effects: Effects, arguments: Any, function: Any) -> bool:
    """Whether a person has declined a node, and the graph goes on. An edge cannot be left out."""
    approval = await effects.approval(
        node.name, arguments, function, has_activity=True, is_editable=False
    )
    if approval.declined and node.spec is None:
        raise UsageError(f"{node.name} was declined, and the graph cannot go on without that edge")
    return approval.declined is not None


async def _call_here(runnable: Any, state: Any, config: Any) -> Any:
    if isinstance(runnable, RunnableCallable) and runnable.func is code.function_of(runnable):
        result = runnable.invoke(state, config)  # Its async form uses a thread.
        return await result if inspect.isawaitable(result) else result
    return await runnable.ainvoke(state, config)


def _only_local_tools(node: Node) -> ToolNode:
    """Middleware may put another tool in the place of one that runs in the workflow."""
    tools: Any = copy.copy(node.runnable)

    async def execute(request: Any, *rest: Any) -> Any:
        if request.tool is not None and not node.runs_here(request.tool):
            raise UsageError(f"{request.tool.name} is a step, and cannot replace a child's tool")
        return await node.runnable._execute_tool_async(request, *rest)

    if code.wrapper_of(tools) and get_runtime_overrides().aio_to_thread is None:
        set_runtime_overrides(aio_to_thread=_without_thread)
    tools._execute_tool_async, tools.afunc = execute, tools._afunc
    return tools  # type: ignore[no-any-return]


async def _without_thread(
    usual: Any, context: Any, function: Any, *args: Any, **kwargs: Any
) -> Any:
    """LangChain has LangSmith wrap all middleware, and that uses threads even with tracing off."""
    if workflow.in_workflow():
        return context.run(function, *args, **kwargs)
    return await usual(context, function, *args, **kwargs)


def _arguments_of(function: Any, state: Any) -> dict[str, Any]:
    return {next(iter(inspect.signature(function).parameters)): state}


def _unpacked(packed: str, output: dict[str, Any], call: Call) -> Any:
    """With the ids of this call, for the output may be that of the run which this one resumes."""
    value = wire.unpack(comparison.with_own_ids(packed, output.get("ids", {}), call.state))
    for message in wire.tool_messages(value) if "call" in output and "result" in output else ():
        if message.tool_call_id == output["call"]:
            message.tool_call_id = wire.unpack(call.state)["tool_call"]["id"]
    return value


def _questions_of(pause: Pause) -> str:
    return wire.pack(vars(replace(pause, checkpoints=[], made=[])))


def _answers_in(packed: str) -> list[Any]:
    return list(wire.unpack(packed)["answers"].values())


def _output_in(error: ActivityError) -> Any:
    """A step that had no effect says so by failing, and its output is in that failure."""
    details = error.cause.details if isinstance(error.cause, ApplicationError) else ()
    is_ours = len(details) == 1 and isinstance(details[0], dict)
    return details[0] if is_ours and "failure" in details[0] else None


def _policy(node: Node) -> Any:
    return next(iter(node.retry_policies), None)


def _retries(node: Node) -> RetryPolicy:
    if (policy := _policy(node)) is None:
        return TURN_RETRIES if node.is_turn else RetryPolicy(maximum_attempts=ATTEMPTS)
    first, longest = max(policy.initial_interval, 0.001), policy.max_interval
    return RetryPolicy(
        timedelta(seconds=first),
        max(policy.backoff_factor, 1),
        timedelta(seconds=max(first, longest)),
        max(policy.max_attempts, 1),
    )


def _timeout(node: Node) -> timedelta:
    """LangGraph keeps a node's own time-out, inside the step."""
    return max(TURN_TIMEOUT, timedelta(seconds=_own_timeout(node) + 60))


def _own_timeout(node: Node) -> float:
    return getattr(getattr(node.spec, "timeout", None), "run_timeout", None) or 0
