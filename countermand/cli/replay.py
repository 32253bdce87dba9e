"""`countermand replay`."""

from typing import Annotated

import typer

from countermand.cli import options, output
from countermand.model.text import plain


def replay(
    modules: options.Modules = None,
    ids: Annotated[
        list[str] | None,
        typer.Option(
            "--id", metavar="ID", help="Only this run, even if closed or pinned. May be repeated."
        ),
    ] = None,
    task_queue: options.TaskQueue = None,
    config: options.ConfigFile = None,
    json: options.Json = False,
) -> None:
    """Check, before a deploy, that the code in these modules can take over the open runs."""

    async def main() -> int:
        from countermand.ops.replay import ReplayCheck, histories
        from countermand.worker import logs
        from countermand.worker.serve import connect_for

        # What a failed replay logs is said once, below.
        logs.configure(level="critical")
        sources = options.modules_or_default(modules)
        client = await connect_for(sources, task_queue, config)
        check = ReplayCheck(sources, client.config, client.temporal.namespace)
        results, pinned = [], 0
        async for each in histories(client, ids or ()):
            kept = None if ids else await check.check_if_pinned(client, each)
            results.append(kept or await check.check(each))
            pinned += kept is not None
        broken = [result for result in results if result.problem]
        if json:
            output.document(
                {"checked": len(results), "broken": broken} | ({"pinned": pinned} if pinned else {})
            )
        for result in () if json else broken:
            output.say(plain(f"{result.id}: {result.problem}"))
        if pinned:
            output.note(
                f"{pinned} of {len(results)} stay on the version that they are pinned to; this "
                "code needs only their undos and agents"
            )
        if broken:
            output.note(
                f"this code cannot take over {len(broken)} of {len(results)}; keep the undos and "
                "agents that they need, put other changes behind workflow.patched(), and draw ids "
                "and times from temporalio.workflow or in a step"
            )
        elif results:
            output.note(f"{len(results) - pinned} replayed; this code can take over")
        else:
            output.note(f"no run is open on the task queue {client.task_queue!r}")
        return output.FAILED if broken else output.OK

    output.execute(main())
