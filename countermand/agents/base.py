"""The interface between a worker and an agent of any protocol."""

from collections.abc import AsyncGenerator, Callable
from typing import Protocol, runtime_checkable

from countermand.agents.secrets.scrubber import Scrubber
from countermand.model.calls import Call, Report

Reports = AsyncGenerator[Report, None]
Emit = Callable[[Report], None]

NO_DETACH = 'it ends with its worker and so cannot be detached; use on_cancel="finish"'


class Agent(Protocol):
    """One configured agent. A worker makes one of these and uses it for many tasks at once.

    The four generators yield news as it comes; the worker coalesces it. They report trouble and do
    not raise it. The worker may cancel or close one at any moment, and that must not cancel the
    remote task, unless it was reported as `held`.
    """

    protocol: str
    """The child's `kind` in the Outcome."""
    scrubber: Scrubber
    """Knows the agent's secrets. No report has one in it."""

    async def prepare(self) -> Report | None:
        """Do what must precede a send and starts no work, such as reading the card.

        Quick once it has succeeded. Gives an `unsent` report if no send is possible.
        """

    def start(self, call: Call) -> Reports:
        """Send the message, once, and follow the task.

        Yields the task's id as soon as it is known. The last report is an end, `unsent`, `resend`,
        a `fault`, or `input-required`; a `local` task is followed through its questions. The
        workflow does the retrying, because only it knows whether the run has been cancelled.
        """

    def watch(self, call: Call) -> Reports:
        """Follow a task that another worker, or an earlier attempt, started. Ends like `start`.

        With no task id the send may or may not have happened: look it up, and never send.
        """

    def answer(self, call: Call) -> Reports:
        """Answer the task's question with `call.parts`, and follow it on like `start`.

        For a `local` task, only hand the answer over: `start` is still following it.
        """

    def stop(self, call: Call) -> Reports:
        """Ask the task to stop, read it back, and go on asking until it has ended.

        Runs beside the watcher, or after its death, and on connections of its own. Yields an
        `obstacle` whenever the reason for not having stopped changes, and last the end with the
        output read back. The worker cuts it off at `call.stop_by`. With no task id, look the task
        up first. Returning with no end means that nothing more can be done from here.
        """

    async def aclose(self) -> None:
        """Release connections and processes."""


@runtime_checkable
class KeepsSessions(Protocol):
    """An agent that may hold a session for each run, as `Call.session` says."""

    @property
    def keeps_sessions_for(self) -> float | None:
        """How long one may be kept for its run's follow-up. None if it has no sessions."""

    async def end_session(self, id: str) -> None:
        """Nothing will use it any more."""
