"""An A2A agent, as a worker sees it."""

from countermand.agents.a2a.follow import Follower
from countermand.agents.a2a.peer import Peer
from countermand.agents.a2a.settings import A2ASettings
from countermand.agents.a2a.stop import Stopper
from countermand.agents.a2a.tasks import Emit, relay
from countermand.agents.a2a.trouble import Trouble
from countermand.agents.base import Reports
from countermand.model.calls import Call, Report
from countermand.model.errors import describe


class A2AAgent:
    """Implements `Agent`. Making one does no I/O."""

    protocol = "a2a"

    def __init__(self, name: str, settings: A2ASettings) -> None:
        self.name = name
        self.peer = Peer(settings)

    async def prepare(self) -> Report | None:
        try:
            await self.peer.dialect()
        except Trouble as trouble:
            # Reading a card starts no work, so any passing failure may be retried.
            passing = trouble.kind in ("no answer", "internal error", "rate limited")
            retry_in = trouble.retry_in or 0 if passing else trouble.retry_in
            return Report(state="unsent", detail=str(trouble), retry_in=retry_in)
        return None

    def start(self, call: Call) -> Reports:
        async def work(emit: Emit) -> None:
            if unsent := await self.prepare():
                emit(unsent)
            else:
                await Follower(self.peer, call, emit).start()

        return relay(work, _fault)

    def watch(self, call: Call) -> Reports:
        return relay(lambda emit: Follower(self.peer, call, emit).watch(), _fault)

    def answer(self, call: Call) -> Reports:
        return relay(lambda emit: Follower(self.peer, call, emit).answer(), _fault)

    def stop(self, call: Call) -> Reports:
        return relay(
            lambda emit: Stopper(self.peer, call, emit).stop(),
            lambda error: Report(obstacle=f"unreachable: {describe(error)}"),
        )

    async def aclose(self) -> None:
        await self.peer.aclose()


def _fault(error: Exception) -> Report:
    return Report(fault=str(error) if isinstance(error, Trouble) else describe(error))
