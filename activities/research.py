"""A working document in a folder, which becomes the report."""

from pathlib import Path

from pydantic import BaseModel, Field
from temporalio import activity

from countermand import step_key


class Brief(BaseModel):
    topic: str = "the widget market"
    competitors: list[str] = Field(default=["acme", "globex", "initech"], min_length=1)
    folder: Path = Path(".countermand/research")


class Report(BaseModel):
    document: Path
    topic: str
    sections: dict[str, str]


def document_for(brief: Brief, key: str) -> Path:
    """Named by the step's key, so that a retry finds it, and so does an undo with no result."""
    return brief.folder.absolute() / f"{key}.md"


def tombstone_for(document: Path) -> Path:
    return document.parent.with_name(f".{document.parent.name}.withdrawn") / document.name


@activity.defn
async def open_document(brief: Brief) -> Path:
    document = document_for(brief, step_key())
    document.parent.mkdir(parents=True, exist_ok=True)
    _write(document, f"# {brief.topic}\n\nResearch is under way.\n")
    return document


@activity.defn
async def write_report(report: Report) -> None:
    sections = "".join(f"\n## {name}\n\n{text}\n" for name, text in report.sections.items())
    _write(report.document, f"# {report.topic}\n{sections}")


def _write(document: Path, text: str) -> None:
    # An attempt that timed out may still get here after the undo. Checking after the write, while
    # the undo marks before it deletes, leaves no order in which the document survives.
    document.write_text(text, encoding="utf-8")
    if tombstone_for(document).exists():
        document.unlink(missing_ok=True)
