"""Runs one node so that it can pause at `interrupt()`, and go on from there in another step.

LangGraph runs a node that paused again from its start. The node is therefore run as a graph of its
own, whose checkpoints hold the answers so far, and the place of any graph that the node has called.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphInterrupt, ParentCommand, is_invalid_resume
from langgraph.func import entrypoint
from langgraph.pregel import Pregel
from langgraph.types import Command

from countermand import UsageError
from countermand.frameworks.langgraph import code, inert, wire

Frames = list[tuple[FrameType, int, bool]]

astream = Pregel.astream
"""LangGraph's own, which the plugin replaces in a delegation."""

_PLACE = ("thread_id", "checkpoint_ns", "checkpoint_id")


@dataclass
class Pause:
    """It is in history, so its fields stay."""

    interrupts: list[Any] = field(default_factory=list)
    """None for `interrupt_before` or `interrupt_after` in a graph that the node has called."""
    checkpoints: list[Any] = field(default_factory=list)
    made: list[Any] = field(default_factory=list)
    """The `@effect` calls so far: the place and digest of each, and its result if it stands."""
    objection: str | None = None
    """Why the last answer would not do."""
    answers: dict[str, Any] | None = None


def is_pause(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, GraphInterrupt) or is_invalid_resume(error))


async def run(
    name: str,
    body: Callable[[Any], Awaitable[Any]],
    config: Any,
    pause: Pause | None,
    context: Any = None,
    **options: Any,
) -> Any:
    """What `body(config)` returns, or a Pause. `options` are those of an entrypoint."""
    saver, ended, metadata = _Saver(pause), [], config.get("metadata") or {}

    async def node(_: Any, config: RunnableConfig) -> None:
        config["metadata"].update({k: v for k, v in metadata.items() if "checkpoint" not in k})
        try:
            ended.append(await body(config))
        except ParentCommand as command:  # From a graph that it has called.
            ended.append(Command(update=command.args[0].update, goto=command.args[0].goto))

    node.__name__ = name
    graph: Any = entrypoint(checkpointer=saver, **options)(node)
    input: Any = True if pause is None else Command(resume=pause.answers) if pause.answers else None
    config = {**config, "configurable": {"thread_id": name, **config.get("configurable", {})}}
    interrupts, outer = [], var_child_runnable_config.get()
    var_child_runnable_config.set(None)
    try:
        async for update in astream(graph, input, config, context=context, durability="exit"):
            interrupts += update.get("__interrupt__", ())
    except Exception as error:
        if pause is None or not is_invalid_resume(error):
            raise
        return Pause(pause.interrupts, pause.checkpoints, objection=_objection(error))
    finally:
        var_child_runnable_config.set(outer)
    return ended[0] if ended else Pause(interrupts, saver.saved())


def _objection(error: Any) -> str:
    return "; ".join(" ".join([*map(str, each["loc"]), each["msg"]]) for each in error.errors())


class _Saver(InMemorySaver):
    def __init__(self, pause: Pause | None) -> None:
        super().__init__(serde=wire.SERIALIZER)
        _fill(vars(self), pause.checkpoints if pause else [])

    def put(self, config: Any, *args: Any, **kwargs: Any) -> Any:
        """Without the rest of the config, which may hold the worker's secrets."""
        place = {k: v for k, v in config["configurable"].items() if k in _PLACE}
        return super().put({"configurable": place}, *args, **kwargs)

    def saved(self) -> list[Any]:
        return _flat({name: each for name, each in vars(self).items() if isinstance(each, dict)})


def _flat(mapping: dict[Any, Any]) -> list[Any]:
    return [
        [key, True, _flat(value)] if isinstance(value, dict) else [key, False, value]
        for key, value in mapping.items()
    ]


def _fill(mapping: dict[Any, Any], flat: list[Any]) -> None:
    for key, is_mapping, value in flat:
        if not is_mapping:
            mapping[key] = value
        elif isinstance(mapping, defaultdict) and mapping.default_factory:
            _fill(mapping[key], value)
        else:
            _fill(mapping.setdefault(key, {}), value)


def frames_of(error: BaseException) -> Frames:
    """The user's frames that a pause has left, with the place in each, and if it was in a graph."""
    found: Frames = []
    is_in_graph, trace, entries = False, error.__traceback__, []
    while trace is not None:
        entries.append(trace)
        trace = trace.tb_next
    for entry in reversed(entries):
        module = entry.tb_frame.f_globals.get("__name__")
        if code.is_librarys(module):
            is_in_graph |= module == Pregel.__module__
        else:
            found.append((entry.tb_frame, entry.tb_lasti, is_in_graph))
            is_in_graph = False
    return found


def has_not_acted(frames: Frames) -> bool:
    return all(inert.has_not_acted(*each) for each in frames)


def refusal(name: str) -> UsageError:
    return UsageError(
        f"{name} may have acted before its interrupt(), and LangGraph would run it again from its "
        "start; declare it read_only, or call interrupt() first, or act through @effect functions"
    )
