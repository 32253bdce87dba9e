"""What a worker can learn of another on its host: which attempts it took, and that it is gone.

Each process leaves a file that says which it is. A missing file proves nothing, and nor does one
from another boot or another container. To see that a process is gone needs Linux's /proc.
"""

import functools
import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from countermand.agents.processes import exit_records

VARIABLE = "COUNTERMAND_WORKER_PID"
"""A worker sets this, and what it starts inherits it."""
_KEPT = 1000
_SLOTS, _SLOT, _DIGEST = 16_384, 256, 32
"""The table of attempts has a fixed size. A newer one may take the place of an older."""


class _Process(NamedTuple):
    pid: int
    parent: int
    group: int
    session: int
    started: int
    """In ticks since the boot. It tells a process from a later one with the same id."""
    is_dead: bool


class _Record(BaseModel):
    place: str
    process: _Process


def own_name() -> str:
    """The name of this process, whose record is written if the host has a place for it."""
    return _name_of(os.getpid())


@functools.cache
def _name_of(pid: int) -> str:
    name = uuid.uuid4().hex[:12]
    with suppress(OSError):
        record = _Record(place=_place(), process=_read(pid))
        (_folder() / name).write_text(record.model_dump_json())
        for old in sorted(_folder().iterdir(), key=lambda each: each.stat().st_mtime)[:-_KEPT]:
            old.unlink()
    return name


def is_gone(name: str) -> bool:
    """False if that cannot be told from here."""
    try:
        record = _Record.model_validate_json((_folder() / name).read_bytes())
        if record.place != _place():
            return False
        # Twice, for a process may fork and leave while the list is being read.
        return not (_remains(record.process) or _remains(record.process))
    except (OSError, ValueError):
        return False


def note_attempt(attempt: str, worker: str) -> None:
    name = worker.encode()
    if len(line := _digest(attempt, name) + name) <= _SLOT:
        with suppress(OSError), _table(attempt) as table:
            table.write(line.ljust(_SLOT, b"\0"))


def worker_of(attempt: str) -> str | None:
    """None if no worker of this host has noted it, or the note is gone."""
    with suppress(OSError), _table(attempt) as table:
        line = table.read(_SLOT)
        if line[:_DIGEST] == _digest(attempt, name := line[_DIGEST:].rstrip(b"\0")):
            return name.decode()
    return None


@contextmanager
def _table(attempt: str) -> Iterator[FileIO]:
    """At the place of this attempt."""
    if os.name != "posix":
        raise OSError("this system has no folder for records")
    file = os.open(exit_records.root() / "attempts", os.O_RDWR | os.O_CREAT, 0o600)
    with FileIO(file, "r+") as table:
        table.seek(int.from_bytes(_digest(attempt, b"")) % _SLOTS * _SLOT)
        yield table


def _digest(attempt: str, worker: bytes) -> bytes:
    return hashlib.sha256(attempt.encode() + b"\0" + worker).digest()


def _remains(worker: _Process) -> bool:
    table = _processes()
    ours, pid = set[int](), os.getpid()
    while pid in table and pid not in ours:
        ours.add(pid)
        pid = table[pid].parent
    for each in table.values():
        if each.is_dead or each.started < worker.started:
            continue
        if (each.pid, each.started) == (worker.pid, worker.started):
            return True
        parent = table.get(each.parent)
        is_orphan = parent is None or parent.pid == 1 or parent.session != each.session
        is_in_its_group = is_orphan and each.group == worker.group
        if each.pid not in ours and (is_in_its_group or _has_variable(each.pid, worker.pid)):
            return True
    return False


def _has_variable(pid: int, worker: int) -> bool:
    try:
        variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return False
    return f"{VARIABLE}={worker}".encode() in variables


def _processes() -> dict[int, _Process]:
    table = {}
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with suppress(FileNotFoundError, ProcessLookupError):
            table[pid] = _read(pid)
    return table


def _read(pid: int) -> _Process:
    state, *rest = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    parent, group, session, threads, started = (int(rest[at]) for at in (0, 1, 2, 16, 18))
    return _Process(pid, parent, group, session, started, state in (b"Z", b"X") and threads <= 1)


def _place() -> str:
    """Where an id and a starting time mean one process."""
    if os.readlink("/proc/self") != str(os.getpid()):
        raise OSError("/proc is that of another container")
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    spaces = (Path("/proc/self/ns", kind) for kind in ("pid", "time"))
    return " ".join([boot, *(os.readlink(each) for each in spaces if each.is_symlink())])


def _folder() -> Path:
    (folder := exit_records.root() / "workers").mkdir(exist_ok=True)
    return folder
