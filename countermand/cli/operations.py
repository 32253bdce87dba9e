"""The commands that look over a fleet: `ls`, `audit` and `doctor`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from countermand.cli import options, output
from countermand.model.text import plain

if TYPE_CHECKING:
    from countermand.client.history.audit import Audit

_BAR = 40


def ls(
    state: Annotated[
        str | None,
        typer.Option(help="working, input-required, canceling, completed, canceled or failed."),
    ] = None,
    reason: Annotated[str | None, typer.Option(metavar="CODE")] = None,
    delegation: options.Delegation = None,
    label: options.Label = None,
    needs_attention: Annotated[
        bool, typer.Option("--needs-attention", help="Not clean, orphaned, stranded or stuck.")
    ] = False,
    canceling_over: Annotated[
        str | None, typer.Option(metavar="D", help="Winding down for longer than this.")
    ] = None,
    children: Annotated[bool, typer.Option("--children", help="Child delegations too.")] = False,
    limit: Annotated[int, typer.Option(min=1)] = 50,
    config: options.ConfigFile = None,
    json: options.Json = False,
) -> None:
    """List runs, open ones first. This needs no worker."""

    async def main() -> int:
        over = (
            None if canceling_over is None else options.duration("--canceling-over", canceling_over)
        )
        client = await options.connect(config)
        runs = await client.runs(
            state=state,
            reason=reason,
            delegation=delegation,
            labels=options.labels(label),
            needs_attention=needs_attention,
            canceling_over=over,
            children=children,
            limit=limit + 1,
        )
        clean = {True: "yes", False: "NO", None: ""}
        rows = [
            (r.id, r.delegation, r.state, clean[r.clean], r.reason or "", f"{r.started:%F %T}Z")
            for r in runs[:limit]
        ]
        if json:
            output.document(runs[:limit])
        elif rows:
            _table([("ID", "DELEGATION", "STATE", "CLEAN", "REASON", "STARTED"), *rows])
            for trouble in filter(None, (run.trouble for run in runs[:limit])):
                output.say(plain(trouble))
        if not runs or len(runs) > limit:
            output.note("there are more; raise --limit" if runs else "no run matches")
        return output.OK

    output.execute(main())


def audit(id: options.RunId, config: options.ConfigFile = None, json: options.Json = False) -> None:
    """Print who cancelled a run and why, each child's answer, each undo and each repair."""

    async def main() -> int:
        trail = await (await options.connect(config)).run(id).audit()
        output.document(trail) if json else _print_audit(trail)
        return output.OK

    output.execute(main())


def _print_audit(trail: "Audit") -> None:
    from datetime import UTC, datetime

    from countermand.cli.render import why

    rows = []
    for line in trail.lines:
        reason = why(line.reason.model_copy(update={"by": None})) if line.reason else None
        said = (
            None if line.text == line.what else line.text,
            line.by and f"by {line.by}",
            line.door and f"through {line.door}",
            reason and f"({reason})",
        )
        when = f"{datetime.fromtimestamp(line.time, UTC):%F %T.%f}"[:-3] + "Z"
        rows.append((when, line.source or "run", line.what, " ".join(filter(None, said))))
    _table(rows)
    if trail.waterfall:
        total = max(max(span.start_ms + span.ms for span in trail.waterfall), 1)
        output.say(f"\nFrom the cancel to the settling: {total} ms")
        _table(
            [
                (
                    span.name,
                    f"{span.ms:>6} ms",
                    "·" * (span.start_ms * _BAR // total) + "█" * max(span.ms * _BAR // total, 1),
                )
                for span in trail.waterfall
            ]
        )


def doctor(
    modules: options.Modules = None,
    task_queue: options.TaskQueue = None,
    config: options.ConfigFile = None,
    json: options.Json = False,
) -> None:
    """Check Temporal, the workers, the sweep, the store and each agent. It starts no work."""

    async def main() -> int:
        from countermand.agents.settings import AdapterSettings
        from countermand.ops.doctor import run_checks
        from countermand.settings.config import load
        from countermand.worker.discovery import discover

        settings, adapters = load(config), []
        if any(isinstance(each, AdapterSettings) for each in settings.agents.values()):
            adapters = [*discover(options.modules_or_default(modules)).adapters.values()]
        checks = await run_checks(settings, lambda: options.connect(config, task_queue), adapters)
        ok = all(check.ok for check in checks)
        if json:
            output.document({"ok": ok, "checks": checks})
        else:
            _table([("ok" if c.ok else "FAILED", c.name, c.detail) for c in checks])
        return output.OK if ok else output.FAILED

    output.execute(main())


def _table(rows: Sequence[Sequence[str]]) -> None:
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        output.say("  ".join(map(str.ljust, row, widths)).rstrip())
