"""Keeps a journal page's facts out of the store, which is where any large payload goes.

Whoever stops a run needs its entries and their ids, and must not need the store for them.
"""

from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from countermand.model import limits
from countermand.model.entry import StepEntry
from countermand.model.errors import UsageError
from countermand.model.ledger import Ledger, Page

FORMAT = 2
"""Only a page that has its large values apart is in format 2. Any other is in format 1."""

_PAGE_BYTES = limits.INLINE_BYTES * 3 // 4
"""A codec may add to it."""
_SMALL_VALUE = 1024
_MOST_INLINE = limits.MIB
"""A workflow task's reply must have room for its sends too."""


@dataclass
class Write:
    """What one turn of the loop wrote."""

    pages: list[Page]
    is_large: bool
    """It was too large for one page, even without its values."""
    is_abridged: bool = False
    """One more write followed, to make the memo smaller."""


def read(value: Any) -> Page:
    page = Page.model_validate(value)
    if page.format > FORMAT:
        raise UsageError(f"this run's journal has format {page.format}; upgrade Countermand")
    return page


def is_large(page: Page) -> bool:
    return len(to_json(page)) > _PAGE_BYTES


def take_values(page: Page) -> Page | None:
    """Move the output and the large values of `page` to a page of their own, if it has any."""
    values = Page(format=FORMAT, output=page.output)
    for change in page.changes:
        large = [f for f in ("input", "result") if len(to_json(change.get(f))) > _SMALL_VALUE]
        if large:
            page.apart[change["key"]] = large
            values.changes.append({"key": change["key"], **{f: change.pop(f) for f in large}})
    if not values.changes and not values.output:
        return None
    page.format, page.output = FORMAT, []
    return values


def put_back(page: Page, values: Page | None) -> None:
    """The reverse of `take_values`. With no `values`, the page says that they are lost."""
    found = {change["key"]: change for change in values.changes} if values else {}
    for change in page.changes:
        if fields := page.apart.get(change["key"]):
            change.update(found.get(change["key"], {f"{name}_lost": True for name in fields}))
    page.output = values.output if values else []


def divide(page: Page) -> list[Page]:
    """A page with very many changes, as several that each stay out of the store.

    The changes whose values are apart are repeated in the last, which is written with the values.
    """
    sizes = [len(to_json(change)) for change in page.changes]
    if sum(sizes) > _MOST_INLINE:
        return [page]
    pages, room = [Page(format=page.format)], _PAGE_BYTES
    for change, size in zip(page.changes, sizes, strict=True):
        if size > room and pages[-1].changes:
            pages.append(Page(format=page.format))
            room = _PAGE_BYTES
        pages[-1].changes.append(change)
        room -= size
    if page.apart:
        changes = [{"key": key} for key in page.apart]
        pages.append(Page(format=page.format, changes=changes, apart=page.apart))
    return pages


def goes_on(page: Page, following: Page) -> bool:
    """Whether `divide` made these two, given that the first has no values and is next to it."""
    sizes = [len(to_json(change)) for change in (*page.changes, *following.changes[:1])]
    return page.format == FORMAT or _PAGE_BYTES < sum(sizes) <= _MOST_INLINE


def warn(ledger: Ledger, warning: str) -> None:
    if warning not in ledger.root.warnings:
        ledger.change(ledger.root, warnings=[*ledger.root.warnings, warning])


def note_gap(ledger: Ledger, why: str) -> None:
    """Entries may be missing, so the run is unclean until a person has looked."""
    root = ledger.root
    if (key := f"{root.key}.lost") not in ledger.entries:
        gap = StepEntry(
            key=key, name="lost-ledger", parent=root.key, owner=root.owner, phase="failed"
        )
        gap.unclean = f"part of the ledger is lost, so there may be more than is listed ({why})"
        ledger.add(gap)
