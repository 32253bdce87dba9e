"""Competitor research: a working document, an analyst for each competitor, and a report."""

from pathlib import Path

from activities.research import Brief, Report, open_document, write_report
from compensations.research import delete_document
from countermand import Saga, delegation


@delegation(deadline="1h")
async def research(saga: Saga, brief: Brief) -> Path:
    """Analyse each competitor in a market, and write a report."""
    document = await saga.step(open_document, brief, undo=delete_document)
    replies = await saga.gather(
        *(
            saga.delegate("analyst", f"Analyse {name} in {brief.topic}.", name=name)
            for name in brief.competitors
        )
    )
    sections = {reply.name: reply.text for reply in replies}
    await saga.step(write_report, Report(document=document, topic=brief.topic, sections=sections))
    return document
