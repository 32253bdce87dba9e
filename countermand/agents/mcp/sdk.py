"""The SDK's client, changed where it would refuse a task or depart from the specification."""

from collections.abc import Mapping
from typing import Any

from mcp import ClientSession, types
from mcp.shared.inbound import find_invalid_x_mcp_header
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher

from countermand.agents.mcp.exchange import current
from countermand.agents.runtime.json_values import Json, fields, items, string


class RawResult(Exception):
    pass


class Dispatcher(JSONRPCDispatcher[Any]):
    """Gives a call its id, and gets its result past the SDK, which would refuse a task."""

    def __init__(self, *streams: Any) -> None:
        super().__init__(*streams)
        self.bad_headers: dict[str, str] = {}
        """By tool. In the new era the SDK leaves such a tool out of the list."""

    async def send_raw_request(
        self, method: str, params: Mapping[str, Any] | None, opts: Any = None, **more: Any
    ) -> Json:
        if method == "tools/call":
            opts = {**opts, "request_id": current().id, "cancel_on_abandon": False}
        result = await super().send_raw_request(method, params, opts, **more)
        if method.startswith(("tools/call", "tasks/")):
            raise RawResult(result)
        for tool in items(result.get("tools")):
            if why := find_invalid_x_mcp_header(fields(tool.get("inputSchema"))):
                self.bad_headers[string(tool.get("name"))] = why
        return result


class TaskRequest(types.Request[Json, str]):
    name_param = "taskId"


class Client(ClientSession):
    async def dispatch_input_request(
        self, ctx: Any, request: types.InputRequest
    ) -> types.InputResponse | types.ErrorData:
        if not isinstance(request, types.ElicitRequest):
            return types.ErrorData(code=types.METHOD_NOT_FOUND, message="Method not found")
        return await super().dispatch_input_request(ctx, request)
