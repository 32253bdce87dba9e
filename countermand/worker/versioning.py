"""A worker's part in Worker Versioning.

The queues that all workers share are in the worker's version, so a pinned run's steps, sends, stops
and undos all stay there. Those of one host or one worker are in none: Temporal allows a version 100
queues, and will not replace it with one that lacks any which is in use. So that a pinned run's work
on a host still gets its own code, each host has queues with the version in their names as well.
"""

import contextlib
import logging
import os
from dataclasses import replace
from typing import Any

from temporalio import workflow
from temporalio.client import Client
from temporalio.common import VersioningBehavior, WorkerDeploymentVersion
from temporalio.service import RPCError
from temporalio.worker import (
    ExecuteWorkflowInput,
    Interceptor,
    WorkerConfig,
    WorkerDeploymentConfig,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
)

from countermand.client import versions
from countermand.model import names
from countermand.model.errors import UsageError
from countermand.saga.versioning import read_behavior
from countermand.saga.workflow import DelegationWorkflow

# The names that Temporal's Worker Controller gives its pods.
NAME_VARIABLE = "TEMPORAL_DEPLOYMENT_NAME"
BUILD_VARIABLE = "TEMPORAL_WORKER_BUILD_ID"
BEHAVIOR_VARIABLE = "COUNTERMAND_VERSIONING_BEHAVIOR"

logger = logging.getLogger(__name__)


def deployment(
    name: str | None = None, build_id: str | None = None, behavior: str | None = None
) -> WorkerDeploymentConfig | None:
    """The environment gives what the arguments do not. None for a worker with no version."""
    name = name or os.environ.get(NAME_VARIABLE)
    build_id = build_id or os.environ.get(BUILD_VARIABLE)
    behavior = behavior or os.environ.get(BEHAVIOR_VARIABLE)
    if not (name or build_id or behavior):
        return None
    if not (name and build_id):
        raise UsageError(
            f"a versioned worker needs both --deployment-name (or {NAME_VARIABLE}) "
            f"and --build-id (or {BUILD_VARIABLE})"
        )
    if "." in name or ":" in name:
        raise UsageError(f"Temporal allows no '.' or ':' in a deployment's name, such as {name!r}")
    if name.startswith("__") or build_id.startswith("__"):
        raise UsageError("Temporal allows no deployment name or build id that starts with '__'")
    version = WorkerDeploymentVersion(name, build_id)
    return WorkerDeploymentConfig(version, True, read_behavior(behavior or "pinned"))


def version_of(config: WorkerConfig) -> WorkerDeploymentVersion | None:
    given = config.get("deployment_config")
    return given.version if given and given.use_worker_versioning else None


def outside_the_version(config: WorkerConfig) -> WorkerDeploymentConfig | None:
    """It still tells Temporal's UI which build the worker is."""
    given, none = config.get("deployment_config"), VersioningBehavior.UNSPECIFIED
    return given and replace(given, use_worker_versioning=False, default_versioning_behavior=none)


def host_queues(config: WorkerConfig, task_queue: str, host: str) -> list[str]:
    version = version_of(config)
    own = [names.host_queue(task_queue, host, versions.name_of(version))] if version else []
    return [names.host_queue(task_queue, host), *own]


async def log_if_not_current(client: Client, config: WorkerConfig) -> None:
    version = version_of(config)
    with contextlib.suppress(RPCError):
        current = (await versions.routing(client, config["task_queue"])).current
        if version is not None and version != current:
            command = versions.command_to_make_current(version)
            name = versions.name_of(version)
            logger.info(f"{name} is not the current version. To give it new runs: {command}")
        elif version is None and current is not None:
            logger.warning(
                f"this worker has no version, and gets no work while {versions.name_of(current)} "
                "is current; give it a deployment name and a build id"
            )


class PinnedRuns(Interceptor):
    """Tells each pinned run its version, which the SDK does not."""

    def __init__(self, config: WorkerDeploymentConfig) -> None:
        self._config = config

    def workflow_interceptor_class(
        self, input: WorkflowInterceptorClassInput
    ) -> type[WorkflowInboundInterceptor]:
        default, name = self._config.default_versioning_behavior, self._config.version

        class Inbound(WorkflowInboundInterceptor):
            async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
                run = workflow.instance()
                if isinstance(run, DelegationWorkflow) and run.delegation is not None:
                    behavior = run.delegation.versioning_behavior or default
                    if behavior == VersioningBehavior.PINNED:
                        run.run_state.scheduler.pinned_to = versions.name_of(name)
                return await super().execute_workflow(input)

        return Inbound
