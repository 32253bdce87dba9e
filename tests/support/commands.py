"""Runs `python -m countermand` in a fork of a process that has imported its libraries already.

Those imports are most of what a command costs. The fork is a process of its own, with its own
folder, variables and exit, and it imports all of Countermand itself.
"""

import asyncio
import contextlib
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading

LIBRARIES = (
    "pydantic.main pydantic.fields pydantic.type_adapter pydantic.functional_validators "
    "temporalio.client temporalio.worker temporalio.envconfig temporalio.contrib.pydantic "
    "typer rich.console structlog ruamel.yaml httpx psutil"
)
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "FAKETIME", "TZ")


def can_fork(variables):
    """Whether an interpreter that is running already can act on these variables."""
    return not any(name.startswith(_READ_AT_START) for name in variables)


async def run(arguments, cwd, env):
    """The exit code, stdout and stderr. If this is cancelled, the command is killed."""
    ours, theirs = socket.socketpair()
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        with theirs:
            socket.send_fds(_parent()[1], [b"."], [theirs.fileno(), out.fileno(), err.fileno()])
        reader, writer = await asyncio.open_connection(sock=ours)
        try:
            writer.write(json.dumps([arguments, cwd, env], default=str).encode() + b"\n")
            code = int(await reader.readline())
        finally:
            writer.close()
        out.seek(0)
        err.seek(0)
        return code, out.read(), err.read()


@functools.cache
def _parent():
    """The process that forks, and the socket to it. It ends when that closes."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", __file__, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
        )
    return process, ours


def _fork_for_each_caller(callers):
    """Returns only in a fork, with its caller's descriptors."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(callers, 1, 3)[1]:
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            callers.close()
            return descriptors
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def _report_end(pid, caller):
    def kill_once_unwanted():
        caller.recv(1)
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    threading.Thread(target=kill_once_unwanted, daemon=True).start()
    try:
        caller.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def _main():
    gc.disable()
    for library in LIBRARIES.split():
        importlib.import_module(library)
    gc.freeze()
    gc.enable()
    connection, out, err = _fork_for_each_caller(socket.socket(fileno=int(sys.argv[1])))
    with socket.socket(fileno=connection) as caller:
        with caller.makefile() as request:
            arguments, cwd, env = json.loads(request.readline())
        if pid := os.fork():
            _report_end(pid, caller)
    for descriptor, standard in ((out, 1), (err, 2)):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = [cwd, *env["PYTHONPATH"].split(os.pathsep)]
    sys.argv[1:] = arguments
    runpy.run_module("countermand", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _main()
