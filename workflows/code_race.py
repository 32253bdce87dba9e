"""Coding agents race on one task, each in a git worktree of its own. The first to pass wins.

A loser is stopped, its diff is saved, and only then is its worktree removed.
"""

from pydantic import BaseModel

from activities.code_race import (
    Challenge,
    Contender,
    Trial,
    Worktree,
    close_worktree,
    create_worktree,
    run_tests,
    take_patch,
    track_changes,
)
from compensations.code_race import remove_worktree, save_diff
from countermand import Part, Saga, delegation


class Victory(BaseModel):
    winner: str
    patch_file: str
    """For `git apply`. The same patch, and each loser's, is among the artifacts."""


@delegation(deadline="2h")
async def code_race(saga: Saga, challenge: Challenge) -> Victory:
    """Give a task to several coding agents, and keep the first patch that passes the tests."""
    host = await saga.host()

    async def contend(saga: Saga, coder: str) -> tuple[Worktree, Part | None]:
        # `wait_for_clean` holds both undos for as long as the coder may still be writing, and
        # holds the removal if the saving fails.
        contender = Contender(repo=challenge.repo, coder=coder)
        worktree = await saga.step(
            create_worktree, contender, undo=remove_worktree, wait_for_clean=True, host=host
        )
        await saga.step(
            track_changes, worktree, undo=save_diff, undo_attempts=3, wait_for_clean=True, host=host
        )
        saga.emit("worktree", str(worktree.path))
        await saga.delegate(coder, challenge.task, name="agent", cwd=str(worktree.path), host=host)
        patch = await saga.step(take_patch, worktree, host=host)
        trial = Trial(worktree=worktree, command=challenge.test)
        await saga.step(run_tests, trial, timeout="30m", heartbeat_timeout="3s", host=host)
        return worktree, patch

    best, patch = await saga.race(*(saga.branch(contend, c, name=c) for c in challenge.coders))
    await saga.step(close_worktree, best, host=host)
    saga.emit(f"{best.coder}.patch", patch)
    return Victory(winner=best.coder, patch_file=str(best.patch_file))
