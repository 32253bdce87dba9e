from pathlib import Path

from temporalio import activity

from activities.research import Brief, document_for, tombstone_for
from countermand import Undo


@activity.defn
async def delete_document(undo: Undo[Brief, Path]) -> None:
    document = document_for(undo.input, undo.step_key)
    # A write may still be on its way, so the key must refuse it from now on.
    tombstone = tombstone_for(document)
    tombstone.parent.mkdir(parents=True, exist_ok=True)
    tombstone.touch()
    document.unlink(missing_ok=True)
