"""The shop's agents in the OpenAI Agents SDK."""

import base64
from datetime import timedelta

from agents import (
    Agent,
    ApplyPatchTool,
    ComputerTool,
    CustomTool,
    FunctionTool,
    GuardrailFunctionOutput,
    HostedMCPTool,
    LocalShellTool,
    ModelSettings,
    RunContextWrapper,
    Runner,
    ShellTool,
    WebSearchTool,
    function_tool,
    handoff,
    input_guardrail,
)
from agents.mcp import MCPServerStdio
from temporalio import activity
from temporalio.openai_agents import ModelActivityParameters, StatelessMCPServerProvider
from temporalio.openai_agents.workflow import activity_as_tool, stateless_mcp_server

from countermand import Effect, Saga, current_saga, delegation, effect
from countermand.frameworks.openai_agents import SagaPlugin
from tests.agents.mcp.servers import COMMAND
from tests.frameworks.shop import tools
from tests.frameworks.shop.tools import Customer, hold, mail, pay, void

MCP_LOG = []


def built(name, functions=(), model="gpt-4o", **options):
    made = [function_tool(each) if hasattr(each, "__name__") else each for each in functions]
    return Agent(name=name, model=model, tools=made, **options)


@effect(undo=void)
async def pay_customer(context: RunContextWrapper[Customer], amount: int) -> str:
    await hold(amount)
    return f"paid {context.context.name}"


GATED = function_tool(pay, name_override="gated", needs_approval=True)
clerk = built("clerk", [hold, pay, mail, GATED], "gpt-4o-mini")
bare_clerk = built("bare clerk", [pay], "gpt-4o-mini")


async def ask_clerk() -> str:
    return (await Runner.run(clerk, "go")).final_output


async def ask_bare_clerk() -> str:
    result = Runner.run_streamed(bare_clerk, "go")
    async for _ in result.stream_events():
        pass
    return result.final_output


async def leave_clerk() -> str:
    async for event in Runner.run_streamed(bare_clerk, "go").stream_events():
        if event.type == "raw_response_event" and event.data.type.endswith("text.delta"):
            break
    return "it has begun"


@activity.defn
async def post(text: str) -> str:
    return await mail(text)


@activity.defn
async def put_aside(amount: int) -> str:
    return await hold(amount)


async def by_hand(context, arguments):
    return await mail("by hand")


async def is_large(context, arguments, call_id):
    return arguments["amount"] > 100


async def run_commands(request):
    return await pay(len(request.data.action.commands))


@input_guardrail
async def is_allowed(context, agent, input):
    verdict = await current_saga().ask("Is it allowed?")
    return GuardrailFunctionOutput(None, tripwire_triggered=verdict == "no")


def shell(name):
    return ShellTool(name=name, executor=run_commands, needs_approval=True)


def hotel():
    return MCPServerStdio(
        {"command": COMMAND[0], "args": [*COMMAND[1:], *MCP_LOG]}, client_session_timeout_seconds=60
    )


AGENTS = {
    "plain": built(
        "plain",
        [
            *tools.PLAIN,
            *(ask_clerk, ask_bare_clerk, leave_clerk, GATED),
            function_tool(pay, name_override="pay_large", needs_approval=is_large),
            function_tool(tools.pay_slowly, timeout=0.3),
            activity_as_tool(post, start_to_close_timeout=timedelta(minutes=1)),
            activity_as_tool(put_aside, start_to_close_timeout=timedelta(minutes=1)),
            FunctionTool("by_hand", "", {"type": "object", "properties": {}}, by_hand),
            clerk.as_tool("clerk", "Ask the clerk."),
        ],
    ),
    "background": built(
        "background", model_settings=ModelSettings(extra_args={"background": True})
    ),
    "guarded": built("guarded", [pay], input_guardrails=[is_allowed]),
    "mcp": built("mcp", mcp_servers=[stateless_mcp_server("hotel")]),
    "shell": built("shell", [shell("shell")]),
    "web search": built("web search", [WebSearchTool()]),
    "hosted": built(
        "hosted",
        [HostedMCPTool({"type": "mcp", "server_label": "crm", "server_url": "http://127.0.0.1:9"})],
    ),
    "other shell": built("a", [shell("other_shell")]),
    "local shell": built("b", [LocalShellTool(executor=run_commands)]),
    "patches": built("c", [ApplyPatchTool(editor=object())]),
    "custom": built("d", [CustomTool("custom", "", by_hand)]),
    "computer": built("e", [ComputerTool(computer=lambda run_context: None)]),
}
PLUGIN = SagaPlugin(
    *AGENTS.values(),
    effects={
        **dict.fromkeys(["hold", "put_aside"], Effect(undo=void)),
        "shell": Effect(in_workflow=True),
        **dict.fromkeys(["search", "ask_clerk", "ask_bare_clerk", "leave_clerk"], "read_only"),
    },
    context_type=Customer,
    mcp_server_providers=[StatelessMCPServerProvider("hotel", hotel)],
    model_params=ModelActivityParameters(streaming_topic="events"),
)


@delegation
async def chat(saga: Saga, case: str) -> str:
    agent, prompt, context = AGENTS.get(case, AGENTS["plain"]), "go", Customer(name="Ann")

    async def closure() -> str:
        return "it ran"

    if case == "built for Bob":
        context = Customer(name="Bob")
    if case.startswith("built"):
        agent = built("built", [*tools.PLAIN, pay_customer])
    if case == "closure":
        agent = built("built", [closure])
    if case == "handoff":
        agent = built("triage", handoffs=[handoff(built("billing", [pay]))])
    if case == "streamed":
        result = Runner.run_streamed(agent, prompt, context=context)
        async for _ in result.stream_events():
            pass
        return result.final_output
    if case == "image":
        url = "data:image/png;base64," + base64.b64encode(b"\x89PNG" * 75_000).decode()
        prompt = [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]
    if case == "long":
        history = []
        for _ in range(9):
            asked = [*history, {"role": "user", "content": "And what then?"}]
            history = (await Runner.run(agent, asked, context=context)).to_input_list()
        return "done"
    return (await Runner.run(agent, prompt, context=context)).final_output
