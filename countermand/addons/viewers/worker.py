"""Workers keep the time, so that a gateway need not be there when it runs out."""

from countermand.addons.viewers.workflow import CancelUnviewed
from countermand.worker.state import WorkerHooks


class UnviewedRuns(WorkerHooks):
    workflows = (CancelUnviewed,)
