"""Moves the benchmark into a Linux network namespace, where there is nothing but loopback."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

_MARK = "BENCH_HAS_OWN_NETWORK"
_UNSHARE = ("unshare", "--map-root-user", "--net")
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def is_entered() -> bool:
    return _MARK in os.environ


def enter() -> None:
    """Start this program again in one, if the machine allows that."""
    if is_entered():
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    elif shutil.which("unshare") and subprocess.call([*_UNSHARE, "true"]) == 0:
        command = [*_UNSHARE, sys.executable, *sys.orig_argv[1:]]
        os.execvpe("unshare", command, os.environ | {_MARK: "1"})
