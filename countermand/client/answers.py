"""Checks changed arguments against a question's schema, before they are sent.

A call inside a step has its types on that step's worker, where the run cannot consult them.
"""

import contextlib
from typing import Any

from pydantic_core import to_jsonable_python

from countermand.model.errors import UsageError, clip, describe
from countermand.model.values import portable


def as_json(value: Any) -> Any:
    try:
        return portable(to_jsonable_python(value))
    except ValueError as error:
        raise UsageError(f"the answer is not JSON: {describe(error)}") from None


def check_changes(tool: str, schema: dict[str, Any], changes: dict[str, Any]) -> None:
    from jsonschema import Draft202012Validator, exceptions, validators  # It is slow to import.
    from referencing import Registry

    fault = None
    with contextlib.suppress(Exception):  # A schema that is broken leaves it to the tool.
        kind = validators.validator_for(schema, Draft202012Validator)
        # With a registry of its own it fetches nothing that a server's schema refers to.
        judge = kind(schema, registry=Registry(), format_checker=kind.FORMAT_CHECKER)
        fault = exceptions.best_match(each for each in judge.iter_errors(changes) if each.path)
    if fault is not None:
        place = ".".join(map(str, fault.absolute_path))
        raise UsageError(f"{tool} cannot take this {place}: {clip(fault.message, 300)}")
