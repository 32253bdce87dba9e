"""A store in a folder. What it makes is private, unless that folder is shared with its group."""

import asyncio
import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from countermand.settings.store.content import Area, Stored
from countermand.settings.store.users import SharedStore


def data_folder() -> Path:
    """The same for all of one user's processes, whatever folder each was started in."""
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "countermand"


SET_FOLDER = "set-folder"
"""A key in the references that 0.1.0 and 0.2.0 did not make. Such a value may refer to Temporal."""


class Folder(SharedStore):
    def __init__(self, path: Path, former: "Folder | None" = None) -> None:
        """What is not in this folder is looked for in the `former` one."""
        super().__init__()
        self._path = path
        self._former = former

    def __str__(self) -> str:
        return f"the store in {self._path}"

    def name(self) -> str:
        return "countermand.folder"

    def claim(self, data: dict[str, str]) -> dict[str, str]:
        return {**data, SET_FOLDER: "1"}

    async def find(self, digest: str) -> bytes:
        try:
            return await super().find(digest)
        except FileNotFoundError:
            if self._former is not None:
                with contextlib.suppress(OSError):
                    return await self._former.find(digest)
            raise

    async def discard(self, digest: str) -> None:
        await super().discard(digest)
        if self._former is not None:
            with contextlib.suppress(OSError):
                await self._former.discard(digest)

    async def put(self, name: str, content: bytes, area: Area = "") -> None:
        await asyncio.to_thread(self._write, self._file(name, area), content)

    async def get(self, name: str, area: Area = "") -> bytes:
        return await asyncio.to_thread(self._file(name, area).read_bytes)

    async def contents(self, area: Area) -> list[Stored]:
        return await asyncio.to_thread(lambda: list(self._list(area)))

    async def has_values(self) -> bool:
        return await asyncio.to_thread(lambda: any(each.digest for each in self._list("")))

    async def move(self, name: str, source: Area, target: Area) -> None:
        await asyncio.to_thread(self._move, self._file(name, source), self._file(name, target))

    async def delete(self, name: str, area: Area) -> None:
        await asyncio.to_thread(self._file(name, area).unlink, missing_ok=True)

    async def make_private(self) -> None:
        """Close the subfolders that 0.2.0 left open to all."""

        def close() -> None:
            for pattern in ("[0-9a-f][0-9a-f]", "set-aside", "namespaces"):
                for folder in self._path.glob(pattern):
                    with contextlib.suppress(OSError):  # It may be another user's.
                        if folder.stat().st_mode & stat.S_IRWXO:
                            self._set_access(folder, 0o2770)

        with contextlib.suppress(OSError):
            await asyncio.to_thread(close)
        if self._former is not None:
            await self._former.make_private()

    def _file(self, name: str, area: Area) -> Path:
        return self._path / (area or name[:2]) / name

    def _list(self, area: Area) -> Iterator[Stored]:
        for folder in self._path.glob(area or "??"):
            for path in folder.iterdir():  # Unlike `glob`, it raises if it may not read.
                with contextlib.suppress(FileNotFoundError):
                    is_draft = path.name.startswith(".")
                    if path == self._file(path.name, area) and path.is_file() and not is_draft:
                        facts = path.stat()
                        yield Stored(path.name, facts.st_size, facts.st_mtime)

    def _move(self, source: Path, target: Path) -> None:
        self._make_folder(target.parent)
        os.utime(source)
        source.replace(target)

    def _write(self, path: Path, content: bytes) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.utime(path)  # Not `touch`, which after a clean-up would leave an empty file.
            return
        self._make_folder(path.parent)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
            with (draft := Path(scratch, "draft")).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            self._set_access(draft, 0o660)
            draft.replace(path)

    def _make_folder(self, folder: Path) -> None:
        self._path.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            folder.mkdir(0o700)
            self._set_access(folder, 0o2770)

    def _set_access(self, path: Path, most: int) -> None:
        root = self._path.stat()
        # Any new folder is 755, so that mode alone shows no wish to share.
        is_shared = root.st_mode & (stat.S_ISGID | stat.S_IWGRP) or not root.st_mode & stat.S_IRWXO
        granted = root.st_mode & (stat.S_ISGID | stat.S_IRWXG) if is_shared else 0
        # Some mounts have one owner and mode for all their files, and refuse a change.
        with contextlib.suppress(OSError):
            try:
                if granted and path.stat().st_gid != root.st_gid:
                    os.chown(path, -1, root.st_gid)
            except PermissionError:
                granted = 0  # It would go to another group.
            path.chmod(most & (stat.S_IRWXU | granted))
