"""What Worker Versioning does with a task queue: who gets new work, and which runs have nobody."""

import time
from dataclasses import dataclass
from shlex import quote

from google.protobuf.field_mask_pb2 import FieldMask
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.deployment.v1 import WorkerDeploymentVersion as RawVersion
from temporalio.api.enums.v1 import TaskQueueType, VersioningBehavior, WorkerVersioningMode
from temporalio.api.taskqueue.v1 import PollerInfo, TaskQueue
from temporalio.api.workflowservice.v1 import (
    DescribeTaskQueueRequest,
    UpdateWorkflowExecutionOptionsRequest,
)
from temporalio.client import Client, WorkflowExecutionDescription
from temporalio.common import WorkerDeploymentVersion as Version

from countermand.client.queries import quoted

UNTAKEN_SECONDS = 10
"""A task that has waited this long has no worker, or none with room for it."""
_POLL_SECONDS = 75
"""A poll lasts a minute, and Temporal goes on listing a poller for minutes after its last."""
_SET_CURRENT = "temporal worker deployment set-current-version"


@dataclass(frozen=True)
class Routing:
    """In the place of a version, None stands for the workers that have none."""

    task_queue: str
    current: Version | None
    ramping: Version | None
    pollers: list[PollerInfo]

    def workers(self, version: Version | None, is_untaken: bool = False) -> list[str]:
        """Those that have polled of late. With a task waiting, a live one would have just now."""
        since = time.time() - (UNTAKEN_SECONDS if is_untaken else _POLL_SECONDS)
        return [
            each.identity
            for each in self.pollers
            if _version_of(each) == version and each.last_access_time.ToNanoseconds() / 1e9 > since
        ]

    def taking_new_runs(self) -> list[str]:
        return self.workers(self.current) + (self.workers(self.ramping) if self.ramping else [])

    def others(self) -> list[Version]:
        """The versions that have workers, and are not current."""
        known = {_version_of(each) for each in self.pollers} - {self.current}
        return sorted((each for each in known if each and self.workers(each)), key=name_of)

    def strands(self, run: WorkflowExecutionDescription) -> Version | None:
        """The version that the run is pinned to, if it has been replaced and has no worker."""
        version = pinned_to(run)
        if version is None or version in (self.current, self.ramping):
            return None
        return None if self.workers(version, waited(run) > UNTAKEN_SECONDS) else version

    def query_for_stranded(self) -> str:
        kept = [each for each in (self.current, self.ramping, *self.others()) if each]
        but = (f" AND TemporalWorkerDeploymentVersion != {quoted(name_of(v))}" for v in kept)
        return self._query_for_pinned() + "".join(but)

    def query_for_pinned_to(self, version: Version) -> str:
        name = quoted(name_of(version))
        return f"{self._query_for_pinned()} AND TemporalWorkerDeploymentVersion = {name}"

    def _query_for_pinned(self) -> str:
        return (
            f"TaskQueue = {quoted(self.task_queue)} AND ExecutionStatus = 'Running' "
            "AND TemporalWorkflowVersioningBehavior = 'Pinned'"
        )

    def why_unserved(self) -> str | None:
        """For one who has found that no worker takes new runs: what versions have to do with it."""
        others = self.others()
        if self.current is None and not others:
            return None
        if self.current is None:
            problem = "no version is current, so versioned workers get no work. Run"
        else:
            problem = f"the current version, {name_of(self.current)}, has no worker. "
            problem += f"Start one with `countermand worker {_options_for(self.current)}`"
            if not others:
                return problem
            problem += ", or run"
        return f"{problem}: {' or '.join(map(command_to_make_current, others))}"


async def routing(client: Client, task_queue: str, workflows: bool = True) -> Routing:
    kinds = TaskQueueType
    reply = await client.workflow_service.describe_task_queue(
        DescribeTaskQueueRequest(
            namespace=client.namespace,
            task_queue=TaskQueue(name=task_queue),
            task_queue_type=(
                kinds.TASK_QUEUE_TYPE_WORKFLOW if workflows else kinds.TASK_QUEUE_TYPE_ACTIVITY
            ),
        ),
        retry=True,
    )
    info = reply.versioning_info
    current, ramping = map(
        _read, (info.current_deployment_version, info.ramping_deployment_version)
    )
    return Routing(task_queue, current, ramping, list(reply.pollers))


async def lost_by(client: Client, run: WorkflowExecutionDescription) -> Version | None:
    """The version that strands the run. Temporal is asked only about one that is pinned."""
    if pinned_to(run) is None:
        return None
    return (await routing(client, run.task_queue)).strands(run)


def pinned_to(run: WorkflowExecutionDescription) -> Version | None:
    """An operator's override goes before what the workflow's code has said."""
    info = run.raw_info.versioning_info
    if info.versioning_override.WhichOneof("override") is not None:
        return _read(info.versioning_override.pinned.version)
    is_pinned = info.behavior == VersioningBehavior.VERSIONING_BEHAVIOR_PINNED
    return _read(info.deployment_version) if is_pinned else None


def waited(run: WorkflowExecutionDescription) -> float:
    """For how long its workflow task has waited for a worker."""
    task = run.raw_description.pending_workflow_task
    if task.HasField("started_time") or not task.HasField("scheduled_time"):
        return 0
    return time.time() - task.scheduled_time.ToNanoseconds() / 1e9


async def unpin(client: Client, workflow: WorkflowExecutionDescription) -> None:
    """Send it to the current version, now and from now on."""
    request = UpdateWorkflowExecutionOptionsRequest(
        namespace=client.namespace,
        workflow_execution=WorkflowExecution(workflow_id=workflow.id, run_id=workflow.run_id),
        update_mask=FieldMask(paths=["versioning_override"]),
        identity=client.identity,
    )
    request.workflow_execution_options.versioning_override.auto_upgrade = True
    await client.workflow_service.update_workflow_execution_options(request, retry=True)


def name_of(version: Version) -> str:
    """As Temporal's search attributes spell it."""
    return f"{version.deployment_name}:{version.build_id}"


def command_to_make_current(version: Version) -> str:
    return f"{_SET_CURRENT} {_options_for(version)}"


def _options_for(version: Version) -> str:
    name, build = quote(version.deployment_name), quote(version.build_id)
    return f"--deployment-name {name} --build-id {build}"


def _read(raw: RawVersion) -> Version | None:
    return Version(raw.deployment_name, raw.build_id) if raw.build_id else None


def _version_of(poller: PollerInfo) -> Version | None:
    options = poller.deployment_options
    if options.worker_versioning_mode != WorkerVersioningMode.WORKER_VERSIONING_MODE_VERSIONED:
        return None
    return Version(options.deployment_name, options.build_id)
