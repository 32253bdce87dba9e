"""A call of an `@effect` function in workflow code, which runs as a step."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from countermand.saga.run import RunState
from countermand.saga.work import step

T = TypeVar("T")


class EffectWork(step.StepWork[T]):
    """`activity` finds the function by `id` on its worker, and calls it with `arguments`."""

    def __init__(
        self,
        run: RunState,
        activity: Callable[..., Any],
        id: str,
        arguments: dict[str, Any],
        returns: Any,
        *,
        name: str,
        undo: Callable[..., Any] | None,
        undo_timeout: Any,
        undo_attempts: int | None,
        **options: Any,
    ) -> None:
        if not options["read_only"]:
            options["digest"] = run.repeats.admit(name, arguments)
        retries = None if options["read_only"] else step.ONE_ATTEMPT
        call = {"function": id, "arguments": arguments}
        super().__init__(run, activity, call, default_name=name, retry_policy=retries, **options)
        self._takes = replace(self._takes, result=returns)
        self._fields |= step.undo_fields(undo, lambda: arguments, undo_timeout, undo_attempts)
        self._fields["function"] = id
