"""The undos of a code race. They run in this order, and only once the coder is gone."""

import asyncio

from temporalio import activity

from activities.code_race import Contender, Worktree
from countermand import Part, Undo


@activity.defn
async def save_diff(undo: Undo[Worktree, None]) -> Part | None:
    """The file that an undo returns becomes an artifact, so it is safe before the worktree goes."""
    return await asyncio.to_thread(undo.input.save)


@activity.defn
async def remove_worktree(undo: Undo[Contender, Worktree]) -> None:
    """Goes by the key, not the result, so it also refuses a `create_worktree` that lands late."""
    await asyncio.to_thread(Worktree.of(undo.input, undo.step_key).remove)
