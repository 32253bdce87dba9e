"""Temporal's workflow sandbox, set up so that a run spends little time on it."""

from collections.abc import Iterable
from dataclasses import replace

from temporalio.worker import (
    UnsandboxedWorkflowRunner,
    WorkflowInstance,
    WorkflowInstanceDetails,
    WorkflowRunner,
)
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from countermand.worker.eviction import guarded
from countermand.worker.store_targets import marking

_PASSED_THROUGH = (
    "countermand",
    "pydantic",
    "pydantic_core",
    "annotated_types",
    "typing_inspection",
)


def tuned(runner: WorkflowRunner, modules: Iterable[str]) -> WorkflowRunner:
    """Importing a delegation's module again for each run would be slow, and httpx would fail."""
    if type(runner) is UnsandboxedWorkflowRunner:
        return _Unsandboxed()
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    restrictions = runner.restrictions.with_passthrough_modules(*_PASSED_THROUGH, *modules)
    if type(runner) is SandboxedWorkflowRunner:
        return _Runner(restrictions=restrictions, runner_class=runner.runner_class)
    return replace(runner, restrictions=restrictions)


class _Runner(SandboxedWorkflowRunner):
    """With a store, the SDK enters the sandbox several times for each payload, to get its context.

    That runs none of the user's code, so it can be done from outside.
    """

    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        instance = super().create_instance(det)
        inside = getattr(instance, "globals_and_locals", {}).get("__temporal_in_sandbox")
        if inside is not None:
            for name in ("get_serialization_context", "get_external_store_context"):
                setattr(instance, name, getattr(inside, name))
        return guarded(marking(instance, det), getattr(inside, "instance", instance))


class _Unsandboxed(UnsandboxedWorkflowRunner):
    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        instance = super().create_instance(det)
        return guarded(marking(instance, det), instance)
