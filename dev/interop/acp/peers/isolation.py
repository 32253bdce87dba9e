"""For a launcher that is started in a network namespace of its own."""

import fcntl
import socket
import struct
import sys

SIOCGIFFLAGS, SIOCSIFFLAGS, IFF_UP = 0x8913, 0x8914, 1


def bring_up_loopback():
    """Nothing else is brought up, so nothing that runs here can reach another host."""
    with socket.socket() as probe:
        loopback = fcntl.ioctl(probe, SIOCGIFFLAGS, struct.pack("40s", b"lo"))
        if struct.unpack_from("16sH", loopback)[1] & IFF_UP:
            sys.exit("this is not a new network namespace")
        fcntl.ioctl(probe, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
