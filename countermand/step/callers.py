"""Whether a function has been called as a tool, so that its result goes to a model."""

import contextvars
import sys
from types import FrameType
from typing import Any

_TOOL_CALLERS = (
    *("pydantic_ai.", "agents.", "langchain_core.tools.", "google.adk.", "agno.", "crewai."),
    *("strands.", "llama_index.", "smolagents.", "autogen_core.", "semantic_kernel.", "dspy."),
)
_BETWEEN = {
    *("countermand", "anyio", "greenback", "outcome", "pydantic", "opentelemetry", "wrapt"),
    *sys.stdlib_module_names,
}


def is_a_framework(frame: FrameType | None, is_sync: bool) -> bool:
    """Of the first caller that does more than pass the call on."""
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in _BETWEEN:
            return module.startswith(_TOOL_CALLERS)
        frame = frame.f_back
    # A pool's thread has no trace of who gave it the function, but for the context. Strands leaves
    # none even there.
    context = contextvars.copy_context().values()
    return is_sync and (any(map(_is_a_frameworks, context)) or "strands" in sys.modules)


def is_data(result: Any) -> bool:
    """Text can stand for it. A framework has its own types for images, artifacts and commands."""
    if isinstance(result, list):
        return all(map(is_data, result))
    return not (isinstance(result, tuple | bytes) or _is_a_frameworks(result))


def _is_a_frameworks(value: Any) -> bool:
    return type(value).__module__.startswith((*_TOOL_CALLERS, "langchain", "langgraph."))
