"""The commands that start a run, and act on one by its id."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from countermand.cli import bulk, options, output
from countermand.model.text import plain

if TYPE_CHECKING:
    from countermand.client.run import Run
    from countermand.model.views.forecast import Forecast


def start(
    name: Annotated[str, typer.Argument(help="The delegation's name, without its module.")],
    input: options.Input = None,
    id: options.NewId = None,
    deadline: options.Deadline = None,
    grace: options.Grace = None,
    budget_usd: options.BudgetUsd = None,
    budget_tokens: options.BudgetTokens = None,
    supersede: Annotated[
        str | None, typer.Option(metavar="KEY", help="Cancel older runs that have this key.")
    ] = None,
    conversation: Annotated[
        str | None, typer.Option(metavar="KEY", help="Its runs go one at a time, in order.")
    ] = None,
    when_busy: Annotated[
        Literal["queue", "reject", "keep", "undo"] | None,
        typer.Option(help="If the conversation has an open run. Default: queue."),
    ] = None,
    label: options.Label = None,
    task_queue: options.TaskQueue = None,
    config: options.ConfigFile = None,
    json: options.Json = False,
) -> None:
    """Start a delegation and print its id. No worker need be up yet."""

    async def main() -> int:
        deadline_seconds = None if deadline is None else options.duration("--deadline", deadline)
        grace_seconds = None if grace is None else options.duration("--grace", grace)
        client = await options.connect(config, task_queue)
        value = await options.input_for(client, client.task_queue, name, input)
        with options.checking_input(input):
            served = await client.check(name, value)
        run = await client.start(
            name,
            value,
            id=id,
            deadline=deadline_seconds,
            grace=grace_seconds,
            budget=options.budget(budget_usd, budget_tokens),
            supersede=supersede,
            conversation=conversation,
            when_busy=when_busy,
            labels=options.labels(label),
        )
        output.document({"id": run.id, "delegation": name}) if json else output.say(run.id)
        if not served:
            await output.warn_no_worker(client, client.task_queue, "the run will begin")
        return output.OK

    output.execute(main())


def cancel(
    id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="The run's id. Or give selectors.")
    ] = None,
    label: options.Label = None,
    delegation: options.Delegation = None,
    principal: options.Principal = None,
    agent: options.Agent = None,
    block: Annotated[
        bool, typer.Option("--block", help="With selectors: later runs do no work, until unblock.")
    ] = False,
    reason: Annotated[
        str, typer.Option(metavar="CODE", help="Why, in a word of your own.")
    ] = "client-requested",
    by: options.By = None,
    note: Annotated[str | None, typer.Option(metavar="TEXT", help="Why, for people.")] = None,
    child: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this child, such as east/acme.")
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Do not undo this work. May be repeated."),
    ] = None,
    keep_all: Annotated[
        bool, typer.Option("--keep-all", help="Undo nothing that has completed.")
    ] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Wait, and print the Outcome.")] = False,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Only say what would be stopped, undone, kept and left."),
    ] = False,
    before_start: Annotated[
        bool, typer.Option("--before-start", help="If the id is unused, cancel its later start.")
    ] = False,
    task_queue: options.TaskQueue = None,
    config: options.ConfigFile = None,
    json: options.Json = False,
) -> None:
    """Cancel a run, or all that match the selectors: stop the agents, check, and undo."""

    async def main() -> int:
        from countermand.model.errors import UsageError

        labels = options.labels(label) or None
        selectors = {
            "labels": labels,
            "delegation": delegation,
            "principal": principal,
            "agent": agent,
        }
        if (id is None) == all(value is None for value in selectors.values()):
            raise UsageError(
                "give either a run's ID, or any of --label, --delegation, --principal and --agent"
            )
        if (child or before_start) if id is None else block:
            raise UsageError("--child and --before-start go with an ID, and --block with selectors")
        if keep and id is None:
            raise UsageError("--keep names the work of one run; with selectors, give --keep-all")
        if keep and keep_all:
            raise UsageError("give either --keep or --keep-all")
        client = await options.connect(config, task_queue)
        if id is None:
            why = {"reason": reason, "by": options.user(by), "note": note}
            how = {"keep": keep_all, "block": block, "wait": wait, "dry_run": dry_run}
            return await bulk.cancel_all(client, json, **selectors, **why, **how)
        run, kept = client.run(id), keep or keep_all
        if dry_run:
            return output.foresee(await _forecast(run, child, kept, before_start), json, "A cancel")
        receipt = await run.cancel(
            reason,
            by=options.user(by),
            note=note,
            child=child,
            keep=kept,
            before_start=before_start,
            door="cli",
        )
        late = receipt.answer == "too-late"
        if not wait:
            output.document(receipt) if json else output.say(receipt.answer)
        if kept and receipt.answer == "already-canceling":
            output.note("warning: it was already being stopped, so this cancel keeps nothing more")
        if not late:
            await output.warn_if_unserved(
                client, id, "the cancel is recorded, and will take effect"
            )
        if wait:
            return output.report(await run.outcome(), json, cancelled=late or child is None)
        return output.TOO_LATE if late else output.OK

    output.execute(main())


async def _forecast(
    run: "Run", child: str | None, keep: bool | list[str], before_start: bool
) -> "Forecast":
    from countermand.model.errors import UnknownRun
    from countermand.model.views.forecast import Forecast

    try:
        return await run.forecast(child, keep=keep)
    except UnknownRun:
        if before_start and child is None:
            return Forecast(answer="accepted")
        raise


def show(
    id: options.RunId,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until it has settled.")] = False,
    config: options.ConfigFile = None,
    json: options.Json = False,
) -> None:
    """Print a run's Outcome so far, what it waits on, and which command comes next."""

    async def main() -> int:
        client = await options.connect(config)
        outcome = await client.run(id).show()
        if not outcome.settled:
            await output.warn_if_unserved(client, id, "the run will go on")
            outcome = await client.run(id).outcome() if wait else outcome
        return output.report(outcome, json)

    output.execute(main())


def watch(
    id: options.RunId,
    offset: Annotated[str | None, typer.Option(help="Go on after the event with this one.")] = None,
    config: options.ConfigFile = None,
    json: options.Json = False,
) -> None:
    """Print a run's events as they come, then its Outcome. Ctrl-C leaves the run alone."""

    async def main() -> int:
        from countermand.cli.live import stamped

        run, began = (await options.connect(config)).run(id), None
        async for event in run.events(offset):
            began = began or event.time
            if json:
                fields = event.model_dump(mode="json")
                output.document({k: v for k, v in fields.items() if v not in (None, [])}, None)
            elif event.outcome is None:
                output.say(stamped(event, began))
            if event.outcome is not None:
                return (
                    output.exit_code(event.outcome) if json else output.report(event.outcome, json)
                )
        return output.OK

    output.execute(main())


def answer(
    id: options.RunId,
    value: Annotated[
        str,
        typer.Argument(help="The answer. To an approval: yes, no, or changed arguments as JSON."),
    ],
    to: Annotated[
        str | None, typer.Option(metavar="NAME", help="The question, if several are open.")
    ] = None,
    data: Annotated[bool, typer.Option("--data", help="VALUE is JSON, or @FILE.")] = False,
    by: options.By = None,
    config: options.ConfigFile = None,
    json: options.Json = False,
) -> None:
    """Answer the question that a run, or an agent in it, is waiting on."""

    async def main() -> int:
        given = options.read_input(value) if data else value
        client = await options.connect(config)
        await output.warn_if_unserved(client, id, "the answer will be taken")
        name = await client.run(id).answer(given, to=to, by=options.user(by))
        output.document({"answered": name}) if json else output.say(f"answered {plain(name)}")
        return output.OK

    output.execute(main())


def artifacts(
    id: options.RunId,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write them here.")] = None,
    config: options.ConfigFile = None,
    json: options.Json = False,
) -> None:
    """List a run's artifacts, or write them to a folder."""

    async def main() -> int:
        from countermand.cli.render import artifact_line
        from countermand.client.history.outcomes import but_for_its_result

        run = (await options.connect(config)).run(id)
        if out is not None:
            saved = await run.save_artifacts(out)
            lines = [plain(str(each.path)) for each in saved]
        else:
            listed = (await but_for_its_result(run.show())).artifacts
            lines = [artifact_line(each).plain for each in listed]
        if json:
            output.document(listed if out is None else saved)
        elif lines:
            output.say("\n".join(lines))
        else:
            output.note(f"{id} has no artifacts")
        return output.OK

    output.execute(main())
