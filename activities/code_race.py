"""The steps of a code race, and the git worktrees that they work on.

Each contender has a folder next to the repository, named after the key of the step that made it:

    REPO-races/CODER-1a2b3c4d/tree/           the worktree
                              base            the commit that it started from
                              changes.patch   all that the coder changed; this is kept
                              closed          the worktree was removed, and may not be made again
"""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field
from temporalio import activity
from temporalio.exceptions import ApplicationError

from countermand import Part, run_command, step_key


class Challenge(BaseModel):
    repo: Annotated[str, Field(pattern=r"^/.*[^/]")]
    """The absolute path of a git repository on the workers' hosts."""
    task: str
    test: Annotated[list[str], Field(min_length=1)]
    """The command that must pass in a contender's worktree."""
    coders: Annotated[list[str], Field(min_length=1)] = ["coder", "rival"]
    """ACP agents from the config."""


class Contender(BaseModel):
    repo: str
    coder: str


class Worktree(BaseModel):
    repo: Path
    coder: str
    folder: Path

    @classmethod
    def of(cls, contender: Contender, key: str) -> "Worktree":
        repo = Path(contender.repo)
        name = f"{contender.coder}-{hashlib.sha256(key.encode()).hexdigest()[:8]}"
        folder = repo.with_name(f"{repo.name}-races") / name
        return cls(repo=repo, coder=contender.coder, folder=folder)

    @property
    def path(self) -> Path:
        return self.folder / "tree"

    @property
    def patch_file(self) -> Path:
        return self.folder / "changes.patch"

    def create(self) -> None:
        self._git("rev-parse", "--verify", "HEAD")
        with self._locked():
            if (self.folder / "closed").exists():
                raise ApplicationError("this step has been undone already", non_retryable=True)
            self._delete()
            self._git("worktree", "add", "--detach", str(self.path))

    def mark_base(self) -> None:
        with self._locked():
            (self.folder / "base").write_bytes(self._git("-C", str(self.path), "rev-parse", "HEAD"))

    def save(self) -> Part | None:
        """Write the patch, unless it is there, and give it. The coder must have stopped."""
        with self._locked():
            if self._unsaved():
                draft = self.patch_file.with_suffix(".draft")
                with draft.open("wb") as file:
                    file.write(self._diff())
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(self.patch_file)
        if not self.patch_file.is_file():
            return None
        patch, name = self.patch_file.read_bytes(), f"{self.coder}.patch"
        try:
            return Part(text=patch.decode(), filename=name)
        except UnicodeDecodeError:
            return Part.file(patch, name)

    def remove(self) -> None:
        if not self.folder.exists() and not self.repo.exists():
            return
        with self._locked():
            if self._unsaved():
                raise ApplicationError(f"the changes in {self.path} are not saved, so it stays")
            (self.folder / "closed").touch()
            self._delete()

    def _unsaved(self) -> bool:
        handed_over = (self.folder / "base").exists() and self.path.exists()
        return handed_over and not self.patch_file.is_file()

    def _diff(self) -> bytes:
        # With an index of its own and the repository's git folder, so that it does not matter
        # what the coder has staged, committed or left locked.
        base = (self.folder / "base").read_text().strip()
        git_folder = os.fsdecode(self._git("rev-parse", "--absolute-git-dir")).strip()
        here = ["-C", str(self.path), "--git-dir", git_folder, "--work-tree", str(self.path)]
        plain = ["--binary", "--no-color", "--no-ext-diff", "--no-textconv"]
        prefixes = ["--src-prefix=a/", "--dst-prefix=b/"]
        with tempfile.TemporaryDirectory() as scratch:
            index = {"GIT_INDEX_FILE": f"{scratch}/index"}
            self._git(*here, "read-tree", base, **index)
            self._git(*here, "add", "--all", **index)
            return self._git(*here, "diff", "--cached", *plain, *prefixes, base, **index)

    def _delete(self) -> None:
        if self.path.exists():
            shutil.rmtree(self.path)
            # Git may not have got as far as listing it.
            with contextlib.suppress(ApplicationError):
                self._git("worktree", "remove", "--force", "--force", str(self.path))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Keeps an attempt that has timed out from running beside the next one, or its undo."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder.parent / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _git(self, *arguments: str, **variables: str) -> bytes:
        command = ["git", "-C", str(self.repo), *arguments]
        done = subprocess.run(command, env=_environment() | variables, capture_output=True)
        if done.returncode:
            raise ApplicationError(f"git: {done.stderr.decode(errors='replace').strip()}")
        return done.stdout


class Trial(BaseModel):
    worktree: Worktree
    command: list[str]


def _environment() -> dict[str, str]:
    """What a coder wrote is run with none of the worker's secrets."""
    return {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}


@activity.defn
async def create_worktree(contender: Contender) -> Worktree:
    worktree = Worktree.of(contender, step_key())
    await asyncio.to_thread(worktree.create)
    return worktree


@activity.defn
async def track_changes(worktree: Worktree) -> None:
    """From here on the worktree cannot be removed until its changes are saved."""
    await asyncio.to_thread(worktree.mark_base)


@activity.defn
async def take_patch(worktree: Worktree) -> Part | None:
    return await asyncio.to_thread(worktree.save)


@activity.defn
async def run_tests(trial: Trial) -> None:
    """Fails if they do. A loser's tests are stopped, with all that they started."""
    done = await run_command(trial.command, cwd=trial.worktree.path, env=_environment())
    if done.returncode:
        tail = (done.stdout[-500:] + done.stderr[-500:]).decode(errors="replace")
        raise ApplicationError(f"the tests failed: {tail}", non_retryable=True)


@activity.defn
async def close_worktree(worktree: Worktree) -> None:
    await asyncio.to_thread(worktree.remove)
