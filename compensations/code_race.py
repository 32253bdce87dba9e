"""The undos of a code race. They run in this order, and only once the coder is gone."""

import asyncio

from temporalio import activity

from activities.code_race import Contender, Patch, Worktree
from countermand import Undo


@activity.defn
async def save_diff(undo: Undo[Worktree, None]) -> Patch | None:
    """Gives the patch too, so that it is in the run's history before the worktree goes."""
    return await asyncio.to_thread(undo.input.save)


@activity.defn
async def remove_worktree(undo: Undo[Contender, Worktree]) -> None:
    """Goes by the key, not the result, so it also refuses a `create_worktree` that lands late."""
    await asyncio.to_thread(Worktree.of(undo.input, undo.step_key).remove)
