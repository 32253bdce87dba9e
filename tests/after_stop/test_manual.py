"""The manual's example, as it is printed."""

import re

from temporalio import activity

from countermand import Undo
from tests.after_stop.script import asking
from tests.support import steps
from tests.support.fleet import ROOT


def pair(name):
    async def do(argument: str | int) -> str:
        await steps.current.write(f"+{name}")
        return name

    async def undo(_: Undo) -> None:
        await steps.current.write(f"-{name}")

    return activity.defn(name=name)(do), activity.defn(name=f"un-{name}")(undo)


async def test_the_example_leaves_nothing_and_changes_the_address_once(fleet, book):
    names = {"__name__": __name__}
    names["change_address"], names["restore_address"] = pair("change_address")
    names["refund"], names["charge_again"] = pair("refund")
    names["book_van"], names["cancel_van"] = pair("book_van")
    activities = [each for each in names.values() if callable(each)]
    text = (ROOT / "docs/guides/after-a-stop.md").read_text()
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names)
    await fleet.serve(names["move"], *activities)
    outcome = await names["change_of_mind"](await asking(await fleet.start("move", "Rua Nova")))
    assert outcome.clean and book.log.count("+change_address") == 1
    assert book.log[-1] == "-change_address" and book.log.count("+refund") == book.log.count(
        "-refund"
    )
