"""A scripted model that takes its script from the prompt. Each answer counts as work."""

import re

from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope, Send

from countermand.testing import ScriptedModel, Turn
from countermand.testing.loopback import Loopback
from dev.chaos.program.node import Node
from dev.chaos.world.work import Work

_WORDS = 4


def _script(loop: Node) -> list[Turn]:
    calls = [
        (c.function, {"mark": c.label, "seconds": c.seconds, "raises": c.manner == "raises"})
        for c in loop.members
    ]
    turns = [calls] if loop.manner == "at-once" else [[call] for call in calls]
    return [Turn("word " * _WORDS, each, pace=loop.seconds / _WORDS) for each in (*turns, [])]


class Model(Loopback):
    """A worker gives its process id as its key."""

    def __init__(self, log: list[Work]) -> None:
        super().__init__(self._answer)
        self._log = log

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            body = await request.body()
        except ClientDisconnect:
            return
        loop = Node.model_validate_json(bytes.fromhex(re.findall(r"plan=(\w+)", body.decode())[0]))
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        pid = int(request.headers["authorization"].split()[-1])
        self._log.append(work := Work(loop.label, pid=pid))
        try:
            await ScriptedModel(_script(loop))._serve(scope, receive_again, send)
        finally:
            work.end()
