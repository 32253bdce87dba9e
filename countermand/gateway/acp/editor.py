"""The ACP client at the other end, and the two versions' ways of telling it things."""

from contextlib import suppress

from acp.connection import Connection

from countermand.agents.runtime.json_values import Json, fields


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}


class Editor:
    """The client, as one session sees it. What is told to one that has left is dropped."""

    def __init__(self, connection: Connection, session: str, version: int, forms: bool) -> None:
        self.version = version
        self.forms = forms
        """It can show an elicitation form."""
        self.state: Json = {"state": "idle"}
        self._connection = connection
        self._session = session

    async def update(self, kind: str, update: Json) -> None:
        params = {"sessionId": self._session, "update": {"sessionUpdate": kind, **update}}
        with suppress(ConnectionError):
            await self._connection.send_notification("session/update", params)

    async def enter(self, state: str, details: Json | None = None) -> None:
        """Report a change of state. Version 1 has none: there, an open prompt is work."""
        if state != self.state["state"]:
            self.state = {"state": state, **(details or {})}
            if self.version == 2:
                await self.update("state_update", self.state)

    async def request(self, method: str, params: Json) -> Json:
        """Cancelling this call sends `$/cancel_request`, and the response is then ignored."""
        params = {"sessionId": self._session, **params}
        return fields(await self._connection.send_request(method, params))
