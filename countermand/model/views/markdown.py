"""An Outcome as Markdown, for the Temporal UI. All that others wrote goes in code spans."""

import re

from countermand.model.errors import clip
from countermand.model.messages import Options
from countermand.model.outcome import Child, Outcome, waiting_on
from countermand.model.text import plain, some

_MOST_LINES = 60
"""The UI sends the whole text in a URL."""


def code(text: str, limit: int = 300) -> str:
    """A code span, which is the one place where neither markup nor a bare link is read."""
    text = plain(clip(text, limit)).strip() or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"


def start_summary(delegation: str, options: Options) -> str:
    """One line, which Temporal limits to 200 bytes."""
    whose = [f"for {options.principal}"] if options.principal else []
    words = [delegation, *whose, *(f"{key}={value}" for key, value in options.labels.items())]
    return code(" ".join(words).encode()[:150].decode(errors="ignore").replace("`", "'"))


def summary(outcome: Outcome) -> str:
    clean = {True: ", clean", False: ", NOT CLEAN", None: ""}[outcome.clean]
    blocks = [f"**{outcome.state}{clean}**" + ", committed" * outcome.committed]
    if reason := outcome.reason:
        by = f" by {code(reason.by)}" if reason.by else ""
        note = f": {code(reason.note)}" if reason.note else ""
        blocks.append(f"Reason: {code(reason.code)}{by}{note}")
    blocks += [code(str(each)) for each in (outcome.decisions or ())[-10:]]
    for word, run in (("Resumes", outcome.resumed_from), ("Resumed as", outcome.resumed_by)):
        blocks += [f"{word} {code(run)}"] if run else []
    blocks += [f"Asks {code(each.name)}: {code(each.text)}" for each in outcome.questions[:10]]
    if not outcome.settled and (waiting := waiting_on(outcome)):
        blocks.append(f"Waiting on {some([code(each) for each in waiting], 10)}")
    if (timing := outcome.timing).settle_ms is not None:
        missed = f" (too slow to {' and '.join(timing.missed)})" if timing.missed else ""
        blocks.append(f"Stopped in {timing.stop_ms} ms, settled in {timing.settle_ms} ms{missed}")
    blocks.append(_at_most(_tree(outcome, "")))
    artifacts = [
        f"- {code(f'{each.source}/{each.name}'.lstrip('/'))} "
        + ("complete" if each.complete else "partial")
        + (f" {code(each.text, 100)}" if each.text else "")
        for each in outcome.artifacts[: _MOST_LINES + 1]
    ]
    blocks += ["Artifacts", _at_most(artifacts)] if artifacts else []
    if outcome.clean is False:
        blocks.append("This is how it closed. `countermand show` says what has been mended since.")
    return "\n\n".join(filter(None, blocks))


def _tree(scope: Outcome | Child, indent: str) -> list[str]:
    def line(name: str, words: list[str | None], detail: str | None) -> str:
        said = f" {code(detail)}" if detail else ""
        return f"{indent}- {code(name)} {', '.join(filter(None, words))}{said}"

    lines = [
        line(step.name, ["step", step.effect, "reused" * step.reused], step.detail)
        for step in scope.steps
    ]
    for child in scope.children:
        lines.append(
            line(
                child.name,
                [child.kind, child.state, child.stop, child.effect, "reused" * child.reused],
                child.detail,
            )
        )
        lines += _tree(child, indent + "  ")
    return lines


def _at_most(lines: list[str]) -> str:
    return "\n".join(lines[:_MOST_LINES] + ["- and more"] * (len(lines) > _MOST_LINES))
