"""The SDK's server with our handlers, for either transport and both eras of the protocol."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any
from urllib.parse import unquote

from mcp import MCPError, types
from mcp.server import Server
from pydantic_core import to_json

from countermand.client.client import Client
from countermand.client.run import Run
from countermand.gateway.mcp import results, tools
from countermand.gateway.mcp.calls import Calls
from countermand.gateway.mcp.host import Context, Host, explained
from countermand.gateway.mcp.tasks import Tasks
from countermand.gateway.runs import Runs
from countermand.model.errors import UsageError
from countermand.model.messages import Options
from countermand.saga.delegation import Delegation

_INSTRUCTIONS = (
    "Each tool but status, answer, cancel, undo and resume starts a durable run, and gives its "
    "Outcome. If its `state` is not completed, canceled or failed, the run goes on: give its `id` "
    "to status, answer or cancel, and do not start it again. If `clean` is false, something may "
    "still be at work or was not undone: tell the user what."
)
_JSON = "application/json"
_OLD_NOT_FOUND = -32002

_Page = types.PaginatedRequestParams | None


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
        self._runs = Runs(client, "mcp", limits)
        self._delegations = delegations
        tasks = Tasks(self._runs, named)
        self.calls = Calls(self._runs, tasks, named, wait, client.config.gateway)
        self.sdk: Server[Any] = Server(
            "countermand",
            version=version("countermand"),
            instructions=_INSTRUCTIONS,
            get_tool_input_schema={each.name: each.input_schema for each in self._listed}.get,
            on_list_tools=self._list_tools,
            on_list_resources=self._list_resources,
            on_list_resource_templates=self._list_templates,
            on_read_resource=self._read_outcome,
        )
        self.sdk.add_request_handler("tools/call", types.CallToolRequestParams, self.calls.call)
        tasks.add_to(self.sdk)

    async def _list_tools(self, context: Context, params: _Page) -> types.ListToolsResult:
        _check_first(params)
        return types.ListToolsResult(tools=self._listed)

    async def _list_resources(self, context: Context, params: _Page) -> types.ListResourcesResult:
        _check_first(params)
        return types.ListResourcesResult(resources=[])

    async def _list_templates(
        self, context: Context, params: _Page
    ) -> types.ListResourceTemplatesResult:
        _check_first(params)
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
        with explained():
            run = await self._run_at(Host(context), params.uri)
            outcome = await self._runs.read(run)
            outcome.artifacts = await run.artifacts()
        text = to_json(outcome.model_dump(mode="json"), inf_nan_mode="null").decode()
        whole = types.TextResourceContents(uri=params.uri, mime_type=_JSON, text=text)
        return types.ReadResourceResult(contents=[whole])

    async def _run_at(self, host: Host, uri: str) -> Run:
        host.caller.need("agents:read")
        id = unquote(uri.removeprefix(results.RESOURCE))
        try:
            if not uri.startswith(results.RESOURCE):
                raise UsageError(f"there is no such resource; read {results.RESOURCE}ID")
            await self._runs.find(host.caller, id, self._delegations)
        except UsageError as error:
            code = types.INVALID_PARAMS if host.is_stateless else _OLD_NOT_FOUND
            raise MCPError(code, str(error), {"uri": uri}) from None
        return self._runs.client.run(id)


def _check_first(page: _Page) -> None:
    if page and page.cursor is not None:
        raise MCPError(types.INVALID_PARAMS, "each list here is one page, so send no cursor")
