"""A session: its prompts run one at a time, in order, and each gets exactly one response."""

import asyncio

from acp import RequestError

from countermand.agents.runtime.json_values import Json
from countermand.gateway.acp.editor import Editor
from countermand.gateway.acp.requests import Prompt, text_of
from countermand.gateway.acp.turn import Service, Turn
from countermand.gateway.delegations import input_of_prompt
from countermand.model.values import Reason


class Session:
    def __init__(self, service: Service, editor: Editor, cwd: str, by: str | None) -> None:
        self.editor = editor
        self.cwd = cwd
        self.active = True
        self._service = service
        self._by = by
        self._floor = asyncio.Lock()
        self._turns: dict[Turn, asyncio.Task[None]] = {}
        self._keys: dict[str, Turn] = {}
        self._abandoned = False

    async def prompt(self, request: Prompt) -> Json:
        # Nothing is awaited until the turn is listed, so a cancel right behind it finds it.
        turn = self._turn(request)
        version, withdrawn = self.editor.version, False
        answerable = turn.decided if version == 2 else turn.ended
        while not answerable.is_set():
            try:
                await answerable.wait()
            except asyncio.CancelledError:
                # This is how the SDK passes on `$/cancel_request`, and also how it shuts down.
                if self._abandoned:
                    raise
                withdrawn = True
                turn.cancel(request.reason(self._by, "the prompt request was cancelled"))
        if not turn.inserted and (version == 2 or withdrawn):
            raise RequestError.request_cancelled()
        if version == 2:
            return {"messageId": turn.run.id}
        if "error" in turn.ending:
            raise RequestError(**turn.ending["error"])
        return turn.ending

    def cancel(self, reason: Reason) -> list[Turn]:
        """Cancel the turn at work and those that are held, and give them."""
        for turn in self._turns:
            turn.cancel(reason)
        return list(self._turns)

    def abandon(self) -> None:
        """Stop following the runs, for the connection is about to close."""
        self._abandoned = True
        for task in self._turns.values():
            task.cancel()

    def _turn(self, request: Prompt) -> Turn:
        key = request.idempotency_key
        earlier = self._keys.get(key or "")
        if earlier and (earlier.inserted or not earlier.ended.is_set()):
            return earlier
        input = input_of_prompt(self._service.delegation, text_of(request.prompt))
        turn = Turn(self._service, self.editor, request.prompt, input, self._by)
        if key is not None:
            self._keys[key] = turn
        self._turns[turn] = asyncio.create_task(self._perform(turn))
        return turn

    async def _perform(self, turn: Turn) -> None:
        try:
            async with self._floor:
                await turn.perform()
        finally:
            del self._turns[turn]
