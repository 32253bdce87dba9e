"""What Temporal's UI shows of a run."""

from typing import Any, Protocol, runtime_checkable

from temporalio import workflow
from temporalio.api.sdk.v1 import WorkflowMetadata
from temporalio.common import RawValue
from temporalio.converter import PayloadConverter
from temporalio.worker import (
    HandleQueryInput,
    Interceptor,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
)

from countermand.model.outcome import Outcome
from countermand.model.views.markdown import summary


@runtime_checkable
class _Shown(Protocol):
    def outcome_so_far(self) -> Outcome | None: ...


class UiSummary(Interceptor):
    """Makes the summary when the UI asks for it, and not on every change."""

    def workflow_interceptor_class(
        self, input: WorkflowInterceptorClassInput
    ) -> type[WorkflowInboundInterceptor]:
        return _Inbound


class _Inbound(WorkflowInboundInterceptor):
    async def handle_query(self, input: HandleQueryInput) -> Any:
        answer = await super().handle_query(input)
        if input.query != "__temporal_workflow_metadata":
            return answer
        shown = workflow.instance()
        if not isinstance(shown, _Shown) or (outcome := shown.outcome_so_far()) is None:
            return answer
        metadata = PayloadConverter.default.from_payload(answer.payload, WorkflowMetadata)
        metadata.current_details = f"{metadata.current_details}\n\n{summary(outcome)}".strip()
        return RawValue(PayloadConverter.default.to_payload(metadata))
