"""A user's module that holds a Temporal plugin, on which its delegation depends."""

from dataclasses import replace
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.plugin import SimplePlugin

from countermand import Saga, delegation
from tests.worker.test_plugin import Scrambler


def make_plugin():
    @activity.defn
    async def inflate(word: str) -> str:
        return word * 100_000

    return SimplePlugin(
        "theirs",
        activities=[inflate],
        data_converter=lambda converter: replace(converter, payload_codec=Scrambler()),
    )


PLUGINS = [make_plugin()]


@delegation
async def inflating(saga: Saga, word: str) -> int:
    limit = timedelta(minutes=1)
    return len(await workflow.execute_activity("inflate", word, start_to_close_timeout=limit))
