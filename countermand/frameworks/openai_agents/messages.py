"""The items of an OpenAI agent's run: those of earlier runs, and the record of its own."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from agents import Handoff, ModelResponse, RunConfig, RunHooks, TResponseInputItem
from pydantic_core import to_json

import countermand
from countermand import Messages


async def history(default: Sequence[Any] | None = None) -> list[TResponseInputItem]:
    """The conversation up to the end of the run before this one, to put before the new message.

    If Temporal no longer has it, this gives `default`. With no `default`, it raises UsageError.
    """
    return await countermand.history(default, format="openai-agents")


class Record:
    """It follows the model's replies and the answers to their calls, whatever a filter sends."""

    def __init__(self, input: Any) -> None:
        given = None if isinstance(input, str) else input if isinstance(input, list) else []
        self.messages = Messages("openai-agents", given)
        if isinstance(input, str):
            self.messages.add([{"role": "user", "content": input}])
        self._unanswered: set[str] = set()
        self._calls: list[Any] = []

    def options(self, config: RunConfig, hooks: Any) -> dict[str, Any]:
        """For the run, around the user's own."""
        ours, theirs = cast(Any, RunHooks()), hooks or RunHooks()
        vars(ours).update({n: getattr(theirs, n) for n in dir(ours) if n.startswith("on_")})

        async def on_llm_end(context: Any, agent: Any, response: ModelResponse) -> None:
            items: list[Any] = response.to_input_items()
            self._unanswered |= {each["call_id"] for each in items if "call_id" in each}
            self._calls = [each for each in items if each.get("type") == "function_call"]
            self.messages.add(items)
            await theirs.on_llm_end(context, agent, response)

        async def filter_input(call: Any) -> Any:
            self.take_answers(call.model_data.input)
            data = (config.call_model_input_filter or (lambda call: call.model_data))(call)
            return await data if inspect.isawaitable(data) else data

        async def on_handoff(context: Any, from_agent: Any, to_agent: Any) -> None:
            """Its filter may take its own result out before any model is sent that."""
            names = {
                each.tool_name if isinstance(each, Handoff) else Handoff.default_tool_name(each)
                for each in from_agent.handoffs
            }
            answer = {
                "type": "function_call_output",
                "output": to_json({"assistant": to_agent.name}).decode(),
            }
            made = [each for each in self._calls if each["name"] in names][:1]
            self.take_answers([answer | {"call_id": each["call_id"]} for each in made])
            await theirs.on_handoff(context=context, from_agent=from_agent, to_agent=to_agent)

        ours.on_llm_end, ours.on_handoff = on_llm_end, on_handoff
        return {"hooks": ours, "run_config": replace(config, call_model_input_filter=filter_input)}

    def take_answers(self, items: list[Any]) -> None:
        answers = {
            each["call_id"]: each
            for each in items
            if str(each.get("type")).endswith("_output") and each.get("call_id") in self._unanswered
        }
        self._unanswered -= answers.keys()
        self.messages.add([*answers.values()])
