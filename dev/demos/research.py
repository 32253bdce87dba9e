"""One analyst finishes, the client cancels, the other two are stopped, and the document goes."""

from activities.research import Brief
from countermand.testing import Behaviour, SimulatedAgent
from dev.demos.stage import perform, stage, watch

_FINDINGS = ["Sells to mid-size firms. ", "Prices rose this year. ", "Support is slow. "]


async def demo() -> bool:
    quick = Behaviour(chunks=_FINDINGS, pace=0.3, artifact="analysis")
    slow = Behaviour(chunks=_FINDINGS, pace=0.9, artifact="analysis", then="wait")
    async with (
        SimulatedAgent(slow, when={"acme": quick}) as analyst,
        stage({"analyst": {"a2a": analyst.url}}) as demo,
    ):
        folder = demo.folder / "research"
        run = await demo.client.start("research", Brief(folder=folder), id="research-7")

        async def leave() -> None:
            await analyst.wait_for("completed")
            await analyst.wait_for("chunk", 2, containing="globex")
            await analyst.wait_for("chunk", 2, containing="initech")
            await run.cancel("client-requested", by="checkout", note="user left")

        outcome = await watch(run, leave())
        documents = list(folder.iterdir())
        stopped = len(analyst.entries("canceled"))
        print(f"The analyst's own log: {stopped} tasks canceled, {len(analyst.working)} at work.")
        print(f"Documents left in the folder: {len(documents)}.")
        return outcome.clean is True and stopped == 2 and not documents


if __name__ == "__main__":
    perform(demo)
