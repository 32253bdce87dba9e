"""An MCP server whose tool asks the same question twice, as an agent does before each command."""

from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("twice", log_level="ERROR")


@server.tool(structured_output=False)
async def confirm(ctx: Context):
    form = "Pay?", {"type": "object", "properties": {}}, ctx.request_id
    return " ".join([(await ctx.session.elicit_form(*form)).action for _ in range(2)])


server.run()
