"""`countermand run`: one delegation from start to Outcome, all in one process."""

import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from countermand.cli import options, output

if TYPE_CHECKING:
    from countermand.client.run import Run
    from countermand.model.outcome import Outcome
    from countermand.saga.delegation import Delegation
    from countermand.settings.config import Config


def run(
    target: Annotated[str, typer.Argument(metavar="MODULE:NAME", help="Or `fanout`.")],
    input: options.Input = None,
    cancel_after: Annotated[
        str | None, typer.Option(metavar="D", help="Cancel it this long after its start.")
    ] = None,
    id: options.NewId = None,
    deadline: options.Deadline = None,
    grace: options.Grace = None,
    budget_usd: options.BudgetUsd = None,
    budget_tokens: options.BudgetTokens = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the artifacts here.")
    ] = None,
    task_queue: Annotated[str | None, typer.Option(help="Default: one of its own.")] = None,
    config: options.ConfigFile = None,
    json: options.Json = False,
) -> None:
    """Run one delegation in this process and print its Outcome. Ctrl-C cancels it cleanly.

    Unless Temporal is configured, this starts a local one.
    """

    async def main() -> int:
        import uuid

        from countermand.builtin.fanout.delegation import fanout
        from countermand.client.client import connect_temporal, standard_settings
        from countermand.ops.local_server import local_temporal
        from countermand.settings.config import load
        from countermand.worker import logs
        from countermand.worker.discovery import find_delegation
        from countermand.worker.serve import DRAIN, connect_for, running

        logs.configure(json, level="warning")
        delay = None if cancel_after is None else options.duration("--cancel-after", cancel_after)
        start: dict[str, Any] = {
            "deadline": deadline and options.duration("--deadline", deadline),
            "grace": grace and options.duration("--grace", grace),
            "budget": options.budget(budget_usd, budget_tokens),
        }
        settings = load(config)
        settings.check_agents()
        settings.sweep_every = 0  # No worker of this queue would be left to serve the schedule.
        delegation: Delegation[Any, Any]
        if target == fanout.name:
            delegation, modules, value = fanout, [], _read_job(input, settings)
        else:
            delegation, module = find_delegation(target)
            modules, value = [module.__name__], options.read_input(input, delegation.input_type)
        with options.checking_input(input):
            delegation.check_input(value)
        if out is not None:
            options.make_folder("--out", out)  # Afterwards, a local Temporal's Outcome is gone.
        queue = task_queue or f"countermand-run-{uuid.uuid4().hex[:8]}"
        async with contextlib.AsyncExitStack() as stack:
            local = None
            if not standard_settings().get("target_host"):
                local = await stack.enter_async_context(local_temporal())
                output.note(f"Local Temporal at {local.address}, with its UI at {local.ui}")
            connect = local.connect if local else connect_temporal
            client = await connect_for(modules, queue, settings, connect)
            await stack.enter_async_context(running(client, modules, DRAIN if not local else 0))
            started = await client.start(delegation, value, id=id, **start)
            outcome, cancelled = await _follow_to_end(started, delay)
            for saved in await started.save_artifacts(out) if out else ():
                output.note(f"Wrote {saved.path}")
            if local:
                await _keep_output(started, outcome, json, has_files=out is not None)
            code = output.report(outcome, json, cancelled, advise=not local)
            if not outcome.clean:
                worker = " ".join(["countermand worker", *modules, "--task-queue", queue])
                output.note(
                    "The local Temporal ends here, so what is not clean is yours to mend."
                    if local
                    else f"To go on with what is not clean: {worker}"
                )
            return code

    output.execute(main())


async def _keep_output(run: "Run", outcome: "Outcome", as_json: bool, has_files: bool) -> None:
    """The local Temporal is about to end, and with it whatever has not been printed or written."""
    import json
    import tempfile

    from countermand.cli import render
    from countermand.model.errors import UsageError
    from countermand.settings.store import data_folder

    if as_json:
        if not has_files and any(part.ref for each in outcome.artifacts for part in each.parts):
            outcome.artifacts = await run.artifacts()
        return
    result = json.dumps(outcome.result, ensure_ascii=False)
    lacks_result = not render.shows_all_of_result(result)
    lacks_artifacts = not (has_files or all(map(render.shows_all_of, outcome.artifacts)))
    if not (lacks_result or lacks_artifacts):
        return
    try:
        (runs := data_folder() / "runs").mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="", dir=runs))
        if lacks_result:
            (folder / "result.json").write_text(result + "\n", encoding="utf-8")
        if lacks_artifacts:
            await run.save_artifacts(folder)
        output.note(f"The whole output is in {folder}")
    except (OSError, UsageError) as error:
        output.note(f"The whole output follows, because it cannot be written to a file: {error}")
        outcome.artifacts = await run.artifacts()
        output.document(outcome.model_dump(mode="json"))


def _read_job(text: str | None, settings: "Config") -> Any:
    """The input of `fanout`, checked against the config too. A fault is given its line."""
    from countermand.builtin.fanout.job import Job
    from countermand.model.errors import UsageError

    if text is None:
        raise UsageError("fanout needs its calls; give them as --input @job.json")
    document = options.input_document(text)
    job = document.validate(Job)
    if (index := job.first_unknown_agent(settings.agents)) is not None:
        fault = settings.unknown_agent(job.calls[index].agent)
        raise document.error(("calls", index, "agent"), fault)
    return document.as_input(Job)


async def _follow_to_end(run: "Run", delay: float | None) -> tuple["Outcome", bool]:
    """The Outcome, and whether a cancel was sent."""
    import asyncio

    from countermand.cli import live
    from countermand.model.errors import CountermandError
    from countermand.worker.serve import on_signals

    loop, me = asyncio.get_running_loop(), options.user(None)
    cancels: list[asyncio.Future[Any]] = []
    answers: list[asyncio.Future[Any]] = []

    def cancel(note: str) -> None:
        cancels.append(asyncio.ensure_future(run.cancel(by=me, note=note, door="cli")))

    def interrupt() -> None:
        output.note("Cancelling. A second Ctrl-C quits without cleaning up.")
        cancel("interrupted")

    async def answer(text: str) -> None:
        try:
            await run.answer(text, by=me)
        except CountermandError as error:
            output.note(str(error))

    def typed() -> None:
        if not (text := sys.stdin.readline()):
            loop.remove_reader(sys.stdin)
        elif text.strip():
            answers.append(asyncio.ensure_future(answer(text.strip())))

    with on_signals(interrupt), contextlib.ExitStack() as stack:
        if delay is not None:
            stack.callback(loop.call_later(delay, cancel, f"--cancel-after {delay:g}s").cancel)
        if _in_foreground():
            loop.add_reader(sys.stdin, typed)
            stack.callback(loop.remove_reader, sys.stdin)
        outcome = await live.follow(run.id, run.events())
    await asyncio.gather(*cancels, *answers)
    return outcome, bool(cancels)


def _in_foreground() -> bool:
    """Whether lines typed at a terminal are for us. They answer the run's questions."""
    import os

    try:
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except (OSError, ValueError, AttributeError):
        return False
