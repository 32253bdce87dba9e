"""The simulated ACP agent, with a step that shows the work log when its processes have gone."""

import os
import socket
import subprocess

from countermand.testing.acp.__main__ import main
from countermand.testing.acp.peer import Peer
from countermand.testing.acp.script import STEPS, parse, perform

MANNERS = {
    "brisk": "sleep:0.2",
    "asks": "ask",
    "fails": "sleep:0.1 crash",
    "endless": "hang",
    "endless-deaf": "on-cancel:ignore hang",
    "endless-exits": "on-cancel:exit hang",
}


async def _work(peer: Peer, _: str) -> str:
    label, manner = peer.prompt.split()
    with socket.create_connection(("127.0.0.1", int(os.environ["WORK_LOG_PORT"]))) as log:
        log.sendall(f"{label} inf\n".encode())
        log.recv(99)
        subprocess.Popen(["sleep", "600"], pass_fds=[log.fileno()], start_new_session=True)
    return await perform(peer, parse(MANNERS[manner].split()))


if __name__ == "__main__":
    STEPS["work"] = _work
    main()
