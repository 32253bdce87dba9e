"""The SDK's server with our handlers, for either transport and both eras of the protocol."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any
from urllib.parse import unquote

from mcp import types
from mcp.server import Server
from pydantic_core import to_json

from countermand.client.client import Client
from countermand.gateway.mcp import results, tools
from countermand.gateway.mcp.calls import Calls
from countermand.gateway.mcp.errors import explained
from countermand.gateway.mcp.host import Context, Host
from countermand.gateway.mcp.runs import Runs
from countermand.gateway.mcp.tasks import Tasks
from countermand.model.errors import UsageError
from countermand.model.messages import Options
from countermand.saga.delegation import Delegation

_INSTRUCTIONS = (
    "Each tool but status, answer and cancel starts a durable run, and gives its Outcome. If its "
    "`state` is not completed, canceled or failed, the run goes on: give its `id` to those three, "
    "and do not start it again. If `clean` is false, something may still be at work or was not "
    "undone: tell the user what."
)
_JSON = "application/json"


class ToolServer:
    """Making one builds the schemas, and asks Temporal nothing."""

    def __init__(
        self,
        client: Client,
        delegations: Mapping[str, Delegation[Any, Any]],
        wait: float,
        limits: Options,
    ) -> None:
        named = tools.by_name(delegations.values())
        self._listed = [*(each.listed for each in named.values()), *tools.control_tools()]
        self._runs = Runs(client, delegations, limits)
        tasks = Tasks(self._runs, named)
        self.calls = Calls(self._runs, tasks, named, wait, client.config.gateway.max_streams)
        self.sdk: Server[Any] = Server(
            "countermand",
            version=version("countermand"),
            instructions=_INSTRUCTIONS,
            on_list_tools=self._list_tools,
            on_list_resources=self._list_resources,
            on_list_resource_templates=self._list_templates,
            on_read_resource=self._read_outcome,
        )
        self.sdk.add_request_handler("tools/call", types.CallToolRequestParams, self.calls.call)
        tasks.add_to(self.sdk)

    async def _list_tools(self, context: Context, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=self._listed)

    async def _list_resources(self, context: Context, params: object) -> types.ListResourcesResult:
        return types.ListResourcesResult(resources=[])

    async def _list_templates(
        self, context: Context, params: object
    ) -> types.ListResourceTemplatesResult:
        outcome = types.ResourceTemplate(
            name="outcome",
            uri_template=results.RESOURCE + "{id}",
            description="A run's whole Outcome, however large, with its artifacts' content.",
            mime_type=_JSON,
        )
        return types.ListResourceTemplatesResult(resource_templates=[outcome])

    async def _read_outcome(
        self, context: Context, params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        caller = Host(context).caller
        with explained({"uri": params.uri}):
            caller.need("agents:read")
            if not params.uri.startswith(results.RESOURCE):
                raise UsageError(f"there is no such resource; read {results.RESOURCE}ID")
            run = await self._runs.find(caller, unquote(params.uri.removeprefix(results.RESOURCE)))
            outcome = await self._runs.read(run)
            outcome.artifacts = await run.artifacts()
        text = to_json(outcome.model_dump(mode="json"), inf_nan_mode="null").decode()
        whole = types.TextResourceContents(uri=params.uri, mime_type=_JSON, text=text)
        return types.ReadResourceResult(contents=[whole])
