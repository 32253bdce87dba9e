"""Which delegations are offered, and what input each takes."""

import inspect
import json
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from pydantic import PydanticUserError, TypeAdapter

from countermand.builtin.fanout.delegation import fanout
from countermand.builtin.fanout.job import Job
from countermand.model.errors import UsageError, clip, describe
from countermand.model.values import portable
from countermand.saga.delegation import Delegation
from countermand.settings.gateway import GatewaySettings


def offered(
    delegations: Iterable[Delegation[Any, Any]], settings: GatewaySettings
) -> dict[str, Delegation[Any, Any]]:
    # Importing `fanout` into a module, to use it as a child, does not expose it.
    own = {each.name: each for each in delegations if each is not fanout}
    return ({fanout.name: fanout} if settings.fanout else {}) | own


def description(delegation: Delegation[Any, Any]) -> str:
    return delegation.__doc__ or f"Runs the delegation {delegation.name}."


def parameters(delegation: Delegation[Any, Any]) -> list[inspect.Parameter]:
    """That of its input, if it takes one."""
    return list(inspect.signature(delegation.function).parameters.values())[1:]


def input_schema(delegation: Delegation[Any, Any]) -> dict[str, Any]:
    if not parameters(delegation):
        return {"type": "null"}
    try:
        return TypeAdapter(delegation.input_type or Any).json_schema()
    except (PydanticUserError, NameError) as error:
        raise UsageError(
            f"the input of {delegation.name} has no JSON schema: {describe(error)}"
        ) from None


def unknown_agent(
    delegation: Delegation[Any, Any], input: Any, agents: Collection[str]
) -> tuple[str, str] | None:
    """The field and the fault, if this is a `fanout` job for an agent that is not configured."""
    if delegation is not fanout:
        return None
    job = Job.model_validate(input)
    if (index := job.first_unknown_agent(agents)) is None:
        return None
    name, known = job.calls[index].agent, clip(", ".join(agents), 500)
    return f"calls.{index}.agent", f"there is no agent called {name!r}; use one of: {known}"


def input_of_prompt(delegation: Delegation[Any, Any], text: str) -> Any:
    """What a person typed if the delegation takes text, and otherwise the JSON that it holds."""
    values: list[Any] = [text]
    with suppress(ValueError, RecursionError):
        values.append(portable(json.loads(text)))
    refusal = ""
    for value in values:
        try:
            delegation.check_input(value)
            return value
        except UsageError as error:
            refusal = str(error)
    if delegation.input_type is None:
        return None  # It takes no input, so any prompt starts it.
    raise UsageError(f"{refusal}; write the prompt as the JSON of its input")
