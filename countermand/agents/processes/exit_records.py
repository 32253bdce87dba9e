"""What any worker on a host can learn of an agent's processes once their own worker is lost.

Each task has a folder of empty files, made before its agent starts:

    end       another worker asks the reaper to kill the tree
    gone      the reaper saw the last process die, and no other will be started
    lost      the worker that started the task will not report its end
    durable   the agent said that its work goes on without its processes

Only `gone` proves anything. A missing folder may be on another host, and proves nothing.
"""

import asyncio
import hashlib
import os
import shutil
import stat
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from countermand.agents.processes.reaper import END, GONE, LOST

_KEEP = 7 * 86400
_PRUNE_EVERY = 3600.0
_LOOK_AGAIN = 0.02
_DURABLE = "durable"

_prune_at = 0.0


def root() -> Path:
    top = Path(tempfile.gettempdir(), f"countermand-acp-{os.getuid()}")
    top.mkdir(mode=0o700, exist_ok=True)
    # Whoever can write here can make a live agent pass for a stopped one.
    info = top.lstat()
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid() or info.st_mode & 0o022:
        raise PermissionError(f"{top} is not a folder of this user alone; remove it or set TMPDIR")
    return top


class ExitRecord:
    """The folder of the task with this key. Raises OSError if this host has no place for it."""

    def __init__(self, key: str) -> None:
        self.folder = root() / hashlib.sha256(key.encode()).hexdigest()[:40]

    def claim(self) -> bool:
        """Make the folder. False if the task was started on this host before."""
        try:
            self.folder.mkdir()
        except FileExistsError:
            return False
        return True

    def share(self, other: "ExitRecord") -> None:
        """Stand for a process that serves several tasks in turn, until `unshare`."""
        self.unshare()
        self.folder.symlink_to(other.folder)

    def unshare(self) -> None:
        self.folder.unlink(missing_ok=True)

    @property
    def claimed(self) -> bool:
        return self.folder.is_dir()

    @property
    def gone(self) -> bool:
        return (self.folder / GONE).exists()

    @property
    def lost(self) -> bool:
        return (self.folder / LOST).exists()

    @property
    def durable(self) -> bool:
        return (self.folder / _DURABLE).exists()

    def mark_durable(self) -> None:
        """Raises OSError: without this mark, a kill would pass for a stop."""
        (self.folder / _DURABLE).touch()

    async def end(self, seconds: float) -> bool:
        """Have the task's reaper kill its tree, and say whether it has done so in time."""
        self._mark(END)
        limit = time.monotonic() + seconds
        while not self.gone and time.monotonic() < limit:
            await asyncio.sleep(_LOOK_AGAIN)
        return self.gone

    def mark_lost(self) -> None:
        self._mark(LOST)

    def mark_gone(self) -> None:
        """For a task whose reaper could not even be started."""
        self._mark(GONE)

    def discard(self) -> None:
        """Remove it, so that it cannot vouch for a later start of the task on another host."""
        shutil.rmtree(self.folder)

    def _mark(self, name: str) -> None:
        with suppress(OSError):
            (self.folder / name).touch()


def find(key: str) -> ExitRecord | None:
    """The record of the task with this key, if it was started on this host."""
    with suppress(OSError):
        if os.name == "posix" and (record := ExitRecord(key)).claimed:
            return record
    return None


async def prune_if_due() -> None:
    global _prune_at
    if _prune_at <= time.monotonic():
        _prune_at = time.monotonic() + _PRUNE_EVERY
        with suppress(OSError):
            await asyncio.to_thread(prune)


def prune() -> None:
    """Remove the records of trees that have been gone for a week."""
    for folder in root().iterdir():
        with suppress(OSError):
            if folder.is_symlink() and not folder.exists():
                folder.unlink()
            elif (folder / GONE).stat().st_mtime < time.time() - _KEEP:
                shutil.rmtree(folder)
