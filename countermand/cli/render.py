"""Outcomes and events as text for people. Nothing that an agent wrote is read as markup."""

import json
import sys

from rich.console import Console
from rich.text import Text
from rich.tree import Tree

from countermand.model.errors import clip
from countermand.model.outcome import Child, Outcome
from countermand.model.text import plain
from countermand.model.values import Artifact, Part, Reason, Spend
from countermand.model.views.events import Event

_STYLES = {
    **dict.fromkeys(("completed", "clean", "kept", "undone", "confirmed", "resolved"), "green"),
    "reused": "cyan",
    **dict.fromkeys(("canceled", "canceling", "input-required", "undoing", "partial"), "yellow"),
    **dict.fromkeys(
        ("failed", "NOT CLEAN", "unconfirmed", "undo-failed", "undo-held", "unknown"), "bold red"
    ),
}
_PREVIEW = 60


def line(name: str, *words: str | None, detail: str | None = None) -> Text:
    text = Text(plain(name), style="bold")
    for word in filter(None, words):
        text.append(f"  {plain(word)}", style=f"not bold {_STYLES.get(word, '')}")
    if detail:
        text.append(f"  {plain(clip(detail, 300))}", style="not bold dim")
    return text


def why(reason: Reason) -> str:
    by = f" by {reason.by}" if reason.by else ""
    return f"{reason.code}{by}" + (f": {reason.note}" if reason.note else "")


def print_outcome(outcome: Outcome) -> None:
    console = Console(file=sys.__stdout__, highlight=False)
    if not console.is_terminal:
        console.width = 1000
    clean = {True: "clean", False: "NOT CLEAN", None: None}[outcome.clean]
    tree = Tree(line(outcome.id, outcome.state, clean, "committed" if outcome.committed else None))
    _grow(tree, outcome)
    console.print(tree)
    for label, value in _facts(outcome):
        if value:
            console.print(Text(f"{label:<10}{plain(value)}"), soft_wrap=True)
    for number, artifact in enumerate(outcome.artifacts):
        console.print(
            Text(" " * 10 if number else "artifacts ") + artifact_line(artifact), soft_wrap=True
        )


def _grow(tree: Tree, scope: Outcome | Child) -> None:
    for step in scope.steps:
        words = ("step", step.effect, "reused" * step.reused)
        tree.add(line(step.name, *words, detail=_located(step.detail, step.error_at)))
    for child in scope.children:
        status = (child.kind, child.state, child.stop, child.effect, "reused" * child.reused)
        _grow(
            tree.add(line(child.name, *status, detail=_located(child.detail, child.error_at))),
            child,
        )


def _located(text: str | None, place: str | None) -> str | None:
    return f"{place}: {text}" if text and place else text


def _facts(outcome: Outcome) -> list[tuple[str, str | None]]:
    reason, timing, spend = outcome.reason, outcome.timing, outcome.spend
    if reason is not None and outcome.error and reason.note == clip(outcome.error, 500):
        reason = reason.model_copy(update={"note": None})
    times = {"stopped": timing.stop_ms, "settled": timing.settle_ms}
    spent = _amount(spend)
    if spend.estimated:
        spent += f", estimated for {clip(', '.join(spend.estimated), 100)}"
    if spent and spend.unreported:
        spent += f"; not reported by {clip(', '.join(spend.unreported), 100)}"
    if spend.overshoot:
        spent += f"; over its budget by {_amount(spend.overshoot)}"
    result = None if outcome.result is None else json.dumps(outcome.result, ensure_ascii=False)
    return [
        ("reason", why(reason) if reason else None),
        *(("decision", str(each)) for each in outcome.decisions or ()),
        ("resumes", outcome.resumed_from),
        ("resumed", outcome.resumed_by and f"as {outcome.resumed_by}"),
        ("labels", ", ".join(f"{key}={value}" for key, value in (outcome.labels or {}).items())),
        ("error", _located(outcome.error, outcome.error_at)),
        *(("warning", warning) for warning in outcome.warnings or ()),
        ("too late", why(outcome.late_cancel) if outcome.late_cancel else None),
        ("result", result and clip(result)),
        *(("question", f"{each.name}: {each.text}") for each in outcome.questions),
        ("spend", spent),
        ("timing", ", ".join(f"{k} in {ms} ms" for k, ms in times.items() if ms is not None)),
        ("too slow", " and ".join(f"to {part}" for part in timing.missed or ())),
    ]


def _amount(spend: Spend) -> str:
    usd = None if spend.usd is None else f"${spend.usd:f}"
    tokens = None if spend.tokens is None else f"{spend.tokens:,} tokens"
    return " and ".join(filter(None, (usd, tokens)))


def artifact_line(artifact: Artifact) -> Text:
    size = sum(part.size or part.byte_count() for part in artifact.parts)
    return line(
        f"{artifact.source}/{artifact.name}".lstrip("/"),
        "complete" if artifact.complete else "partial",
        f"{size:,} bytes",
        detail=clip(preview(artifact.parts), _PREVIEW),
    )


def shows_all_of_result(result: str) -> bool:
    return clip(result) == result


def shows_all_of(artifact: Artifact) -> bool:
    is_text = all(part.text is not None for part in artifact.parts)
    return is_text and sum(len(part.text or "") + 1 for part in artifact.parts) <= _PREVIEW


def preview(parts: list[Part]) -> str:
    texts = (
        part.text
        or part.filename
        or part.url
        or ("" if part.data is None else json.dumps(part.data))
        for part in parts
    )
    return " ".join(" ".join(text[:1000] for text in texts).split())


def event_line(event: Event) -> Text:
    name, reused = event.source or "run", "reused" * event.reused
    if event.type == "state":
        return line(name, event.state, detail=why(event.reason) if event.reason else None)
    if event.type == "status" and event.kind == "step":
        return line(name, "step", event.effect, reused, detail=event.text)
    if event.type == "status":
        effect = None if event.effect == "running" else event.effect
        return line(name, event.kind, event.state, event.stop, effect, reused, detail=event.text)
    if event.call is not None:
        said = event.call.arguments if event.type == "call" else event.call.result
        what = "calls" if event.type == "call" else "hears from"
        return line(name, what, event.call.name, detail=clip(preview([Part(data=said)]), 100))
    if event.chunk is not None:
        return line(name, f"+ {event.chunk.name}", detail=clip(preview(event.chunk.parts), 100))
    choices = f" [{'/'.join(event.choices)}]" if event.choices else ""
    return line(name, "asks" if event.type == "question" else None, detail=f"{event.text}{choices}")
