"""The shop's agents in Pydantic AI. It lists no plugin, and no agent has a TemporalDurability."""

from pydantic_ai import (
    Agent,
    ApprovalRequired,
    BinaryContent,
    CallDeferred,
    FunctionToolset,
    ModelRetry,
    RunContext,
    Tool,
)
from pydantic_ai.capabilities import BatchModelRequests, HandleDeferredToolCalls, Hooks, NativeTool
from pydantic_ai.durable_exec.temporal import TemporalDurability
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.native_tools import MCPServerTool, WebSearchTool
from pydantic_ai.toolsets import AbstractToolset, DynamicToolset

from countermand import Effect, Saga, delegation, effect
from countermand.frameworks.pydantic_ai import SagaCapability
from tests.frameworks.shop import tools
from tests.frameworks.shop.tools import Customer, hold, mail, pay, void

MODEL, SMALL = "openai-responses:gpt-4o", "openai-responses:gpt-4o-mini"
HOLD = {"hold": Effect(undo=void)}


def built(name, effects=None, *others, **options):
    return Agent(MODEL, name=name, capabilities=[SagaCapability(effects), *others], **options)


async def refund(ctx: RunContext, amount: int) -> str:
    await hold(amount)
    if not ctx.retry:
        raise ModelRetry("try again")
    return "refunded"


async def pay_large(ctx: RunContext, amount: int) -> str:
    await hold(amount)
    if not ctx.tool_call_approved:
        raise ApprovalRequired
    return "paid"


async def ask_customer(question: str) -> str:
    raise CallDeferred(kind="question")


@effect(undo=void)
async def pay_customer(ctx: RunContext[Customer], amount: int) -> str:
    await hold(amount)
    return f"paid {ctx.deps.name}"


clerk = Agent(
    SMALL,
    tools=[hold, pay, mail, Tool(pay, name="gated", requires_approval=True)],
    capabilities=[SagaCapability(HOLD)],
)
bare_clerk = Agent(SMALL, tools=[pay])


async def ask_clerk() -> str:
    return (await clerk.run("go")).output


async def ask_bare_clerk() -> str:
    return (await bare_clerk.run("go")).output


class Homemade(AbstractToolset):
    id = "homemade"
    _inner = FunctionToolset([mail])

    async def get_tools(self, ctx):
        found = await self._inner.get_tools(ctx)
        for each in found.values():
            each.toolset = self
        return found

    async def call_tool(self, name, tool_args, ctx, tool):
        return "it ran"


def shout(text: str) -> str:
    return text.upper()


async def doubled(ctx, *, call, tool_def, args):
    return {"amount": args["amount"] * 2}


async def allow_all(ctx, requests):
    return requests.build_results(approve_all=True)


async def listen(ctx, events):
    async for _ in events:
        pass


def is_valid(ctx, amount):
    pass


GATED = Tool(pay, name="gated", requires_approval=True)
AGENTS = {
    "plain": built(
        "plain",
        HOLD
        | dict.fromkeys(["refund", "pay_large"], Effect(undo=void))
        | dict.fromkeys(["search", "ask_clerk", "ask_bare_clerk", "ask_customer"], "read_only"),
        tools=[
            *tools.PLAIN,
            *(refund, pay_large, ask_customer, ask_clerk, ask_bare_clerk, GATED),
            Tool(tools.pay_slowly, timeout=0.3),
            Tool(pay, name="pay_here", durable=False),
            Tool(mail, name="in_a_child", metadata={"temporal": {"child_workflow": {}}}),
        ],
    ),
    "the rest": built("the_rest", {"*": "read_only"}, tools=[tools.search, pay]),
    "durable": built("durable", None, TemporalDurability()),
    "background": built("background", model_settings={"openai_background": True}),
    "batch": built("batch", None, BatchModelRequests()),
    "toolsets": built(
        "toolsets",
        {"hold": Effect(undo=void)},
        toolsets=[
            FunctionToolset([pay], id="till").prefixed("till"),
            FunctionToolset([tools.pay_sync], id="safe").approval_required(),
            DynamicToolset(lambda ctx: FunctionToolset([hold]), id="dynamic"),
            Homemade(),
        ],
    ),
    "helped": Agent(
        OpenAIResponsesModel("gpt-4o"),
        name="helped",
        instructions=lambda: "Be brief.",
        tools=[Tool(pay, args_validator=is_valid)],
        toolsets=[DynamicToolset(lambda ctx: FunctionToolset([hold]), id="dynamic")],
        capabilities=[SagaCapability(HOLD), TemporalDurability(event_stream_handler=listen)],
    ),
    "hooked": built("hooked", None, Hooks(before_tool_execute=doubled), tools=[pay]),
    "handled": built("handled", None, HandleDeferredToolCalls(allow_all), tools=[GATED]),
    "output": built("output", output_type=pay),
    "sync output": built("sync_output", output_type=tools.pay_sync),
    "undeclared output": built("undeclared_output", output_type=shout),
    "declared output": built("declared_output", {"shout": "read_only"}, output_type=shout),
    "hosted": built("hosted", None, NativeTool(MCPServerTool(id="crm", url="http://127.0.0.1:9"))),
    "web search": built("web_search", None, NativeTool(WebSearchTool())),
    "no capability": Agent(MODEL, tools=[mail]),
}


@delegation
async def chat(saga: Saga, case: str) -> str:
    agent, prompt = AGENTS.get(case, AGENTS["plain"]), "go"

    async def closure() -> str:
        return "it ran"

    if case in ("built", "built for Bob"):
        agent = built("built", HOLD, tools=[*tools.PLAIN, pay_customer, closure])
        customer = Customer(name="Bob" if "Bob" in case else "Ann")
        return (await agent.run(prompt, deps=customer)).output
    if case == "built with toolsets":
        agent = built("built", toolsets=[FunctionToolset([pay], id="till")])
    if case == "run-time tools":
        return (await agent.run(prompt, toolsets=[FunctionToolset([mail], id="late")])).output
    if case == "streamed":
        async with agent.run_stream(prompt) as stream:
            return await stream.get_output()
    if case == "image":
        prompt = ["What is it?", BinaryContent(b"\x89PNG" * 75_000, media_type="image/png")]
    if case == "long":
        history = None
        for _ in range(9):
            history = (await agent.run("And what then?", message_history=history)).all_messages()
        return "done"
    return (await agent.run(prompt)).output
