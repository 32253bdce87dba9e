"""A small program that stands between a worker and one agent, and outlives both.

    python -I -S reaper.py CONTROL_FD WORKER_PID RECEIPT_FOLDER

It starts the agent on its own standard streams, and kills every descendant when it is told to or
when the worker dies. On Linux it is a subreaper: orphans become its children, so having no child
proves that the whole tree is gone. Elsewhere it knows the tree by the process groups that it has
seen, and by a variable that all its processes inherit. They inherit the end of a pipe too, so that
one which it cannot find still shows that the tree is not gone.

From the worker it reads one line of JSON (what to run) and then one-byte orders. To the worker it
writes lines of JSON. It imports only the standard library, so that it starts fast.
"""

import ctypes
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

TERMINATE = b"t"
KILL = b"k"
KILL_FOR_RESTART = b"r"
"""Another tree will follow for the same task, so no receipt may say that the task's is gone."""

# Empty files in the receipt folder.
END = "end"
GONE = "gone"
LOST = "lost"

_LINUX = sys.platform == "linux"
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_TICK = 0.25
_MARK = "COUNTERMAND_TREE"


def _prctl(option: int, value: int) -> None:
    arguments = (ctypes.c_ulong(number) for number in (value, 0, 0, 0))
    if _LINUX and ctypes.CDLL(None, use_errno=True).prctl(option, *arguments) != 0:
        raise OSError(ctypes.get_errno(), "this kernel cannot keep track of an agent's processes")


def _ps(*options: str) -> list[str]:
    listing = subprocess.run(["/bin/ps", "-A", *options], capture_output=True, check=True)
    return listing.stdout.decode(errors="replace").split("\n")[:-1]


def _marked(mark: str) -> set[int]:
    """The processes that have this value of the variable."""
    with_variables = "-E" if sys.platform == "darwin" else "e"
    rows = (line.split() for line in _ps(with_variables, "-ww", "-o", "pid=,command="))
    return {int(row[0]) for row in rows if f"{_MARK}={mark}" in row and row[0].isdigit()}


def _processes() -> list[tuple[int, int, int]]:
    """The id, parent and group of every process."""
    if not _LINUX:
        rows = (line.split() for line in _ps("-o", "pid=,ppid=,pgid=,stat="))
        return [(int(row[0]), int(row[1]), int(row[2])) for row in rows if row[3][0] != "Z"]
    table = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            fields = stat.read().rpartition(b")")[2].split()
            table.append((int(pid), int(fields[1]), int(fields[2])))
    return table


class _Reaper:
    def __init__(self, control: socket.socket, worker: int, folder: str) -> None:
        self._control = control
        self._worker = worker
        self._folder = folder
        self._agent: subprocess.Popen[bytes] | None = None
        self._groups: set[int] = set()
        self._signalled = False
        self._mark = os.urandom(6).hex()
        self._held: int | None = None
        """A pipe whose other end only the tree has."""

    def run(self) -> None:
        order = None
        try:
            order = self._serve()
        finally:
            pause = 0.001
            while not self._empty():
                self._signal(signal.SIGKILL)
                time.sleep(pause)
                pause = min(pause * 2, _TICK)
            for mark in {KILL: [GONE], KILL_FOR_RESTART: []}.get(order or b"", [LOST, GONE]):
                with suppress(OSError), open(os.path.join(self._folder, mark), "w"):
                    pass
            self._tell(gone=True)

    def _serve(self) -> bytes | None:
        """Run the agent until the tree must end. Gives the order to end it, if there was one."""
        woken, wake = socket.socketpair()
        wake.setblocking(False)
        signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
        # Handlers, because an ignored signal would stay ignored in the agent.
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        inbox, started, empty = b"", False, False
        # A fork of the worker can keep the socket open, so the parent's id is watched too.
        while os.getppid() == self._worker and not self._signalled:
            if os.path.exists(os.path.join(self._folder, END)):
                break
            ready = select.select([self._control, woken], [], [], _TICK)[0]
            if woken in ready:
                woken.recv(4096)
            if self._control in ready:
                if not (data := self._control.recv(65536)):
                    break
                inbox += data
            if not started and b"\n" in inbox:
                line, _, inbox = inbox.partition(b"\n")
                self._spawn(**json.loads(line))
                started = True
            # A worker that is cancelled as it starts us gives an order, and nothing to run.
            if started or inbox[:1] not in (b"", b"{"):
                for order in (KILL, KILL_FOR_RESTART):
                    if order in inbox:
                        return order
                if TERMINATE in inbox:
                    self._signal(signal.SIGTERM)
                inbox = b""
                if not empty and (empty := self._empty()):
                    self._tell(empty=True)
        return None

    def _on_signal(self, number: int, _frame: object) -> None:
        self._signalled |= number != signal.SIGCHLD

    def _spawn(self, command: list[str], env: dict[str, str], cwd: str) -> None:
        inherited = []
        if not _LINUX:
            self._held, theirs = os.pipe()
            env, inherited = {**env, _MARK: self._mark}, [theirs]
        try:
            _prctl(_PR_SET_CHILD_SUBREAPER, 1)
            # In a session of its own, every process group of the tree holds only the tree.
            self._agent = subprocess.Popen(
                command,
                env=env,
                cwd=cwd,
                pass_fds=inherited,
                start_new_session=True,
                preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
            )
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            self._tell(error=str(error))
        else:
            self._groups = {self._agent.pid}
            self._tell(pid=self._agent.pid)
        for descriptor in inherited:
            os.close(descriptor)
        # The streams are the agent's now, and must close when its side does.
        null = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1, 2):
            os.dup2(null, stream)

    def _empty(self) -> bool:
        """Collect the children that have died, and say whether the tree is gone."""
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if self._agent and child[0] == self._agent.pid:
                    self._agent = None
                    self._tell(exit=os.waitstatus_to_exitcode(child[1]))
        except ChildProcessError:
            return _LINUX or not (self._survey() or self._is_held())
        return False

    def _is_held(self) -> bool:
        if self._held is None:
            return False
        return not select.select([self._held], [], [], 0)[0] or bool(os.read(self._held, 65536))

    def _survey(self) -> set[int]:
        """The process groups of the tree."""
        table = _processes()
        members = {os.getpid()}
        if not _LINUX:
            members |= {pid for pid, _, group in table if group in self._groups}
            members |= _marked(self._mark)
        while found := {pid for pid, parent, _ in table if parent in members} - members:
            members |= found
        self._groups = {group for pid, _, group in table if pid in members} - {os.getpgrp()}
        return self._groups

    def _signal(self, number: int) -> None:
        # By group, which a process cannot outrun by forking.
        for group in self._survey():
            with suppress(OSError):
                os.killpg(group, number)

    def _tell(self, **news: object) -> None:
        with suppress(OSError):
            self._control.sendall(json.dumps(news).encode() + b"\n")


def main() -> None:
    control, worker, folder = sys.argv[1:]
    _Reaper(socket.socket(fileno=int(control)), int(worker), folder).run()


if __name__ == "__main__":
    main()
