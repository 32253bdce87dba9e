"""Keeps a workflow whose code will not end from holding up its worker.

To evict a workflow, the SDK cancels its tasks and makes each call of theirs raise, until they have
all ended. Code that swallows every exception in a loop never ends. Such a workflow is left where it
stands: that costs its memory, where it would have cost a core and the worker's shutdown.
"""

import ctypes
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from temporalio.bridge.proto.workflow_activation import WorkflowActivation
from temporalio.bridge.proto.workflow_completion import WorkflowActivationCompletion
from temporalio.worker import WorkflowInstance

_CPU_SECONDS = 1.0

logger = logging.getLogger(__name__)


def guarded(instance: WorkflowInstance, inner: Any) -> WorkflowInstance:
    """`inner` is the instance that runs the code. A sandbox has its own around that."""
    activate = instance.activate

    def activate_or_evict(act: WorkflowActivation) -> WorkflowActivationCompletion:
        if not any(job.HasField("remove_from_cache") for job in act.jobs):
            return activate(act)
        del vars(instance)["activate"]  # It makes a cycle, which would delay freeing the workflow.
        if not _ends(lambda: activate(act), inner):
            fields = {"run": instance.get_info().workflow_id}
            logger.warning(
                "the run's code swallows BaseException in a loop, so its memory cannot be freed",
                extra={"fields": fields},
            )
            # To free a coroutine is to resume it, on whatever thread the collector is running.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(instance))
        return WorkflowActivationCompletion()

    vars(instance)["activate"] = activate_or_evict
    return instance


def _ends(evict: Callable[[], object], inner: Any) -> bool:
    """It runs on a thread of its own, which can be given up."""
    ended: Future[bool] = Future()
    check = inner._assert_not_read_only

    # Every call to the SDK makes this check, and there the thread holds no lock. A profile
    # function would not do: in Python 3.11 it spins while another thread has a cancel pending.
    def halt_if_spinning(*arguments: Any, **options: Any) -> None:
        if time.thread_time() > _CPU_SECONDS:
            ended.set_result(False)
            threading.Event().wait()
        check(*arguments, **options)

    def run() -> None:
        vars(inner)["_assert_not_read_only"] = halt_if_spinning
        try:
            evict()
        except BaseException:  # Some tasks remain.
            ended.set_result(False)
        else:
            del vars(inner)["_assert_not_read_only"]
            ended.set_result(True)

    threading.Thread(target=run, daemon=True).start()
    return ended.result()
