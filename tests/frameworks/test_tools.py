"""However Pydantic AI or the OpenAI Agents SDK reaches a tool, the Outcome agrees with the bank."""

import json
import re
from importlib import import_module

import pytest
from temporalio.worker import Worker

from countermand import CountermandPlugin, Effect, UsageError
from countermand.frameworks.tools import Effects
from countermand.ops.replay import ReplayCheck
from countermand.testing import Turn
from tests.frameworks.shop import tools
from tests.support.fleet import Fleet, effects, eventually, shown

pytestmark = pytest.mark.heavy

DONE, HELD = Turn("Done."), Turn("Let me see", hold=True)


def call(tool, **arguments):
    return Turn(calls=[(tool, arguments)])


def only(name):
    return pytest.mark.parametrize("shop", [name], indirect=True)


PYDANTIC, OPENAI = only("pydantic_ai"), only("openai_agents")
BOTH = pytest.mark.parametrize("shop", ["pydantic_ai", "openai_agents"], indirect=True)


@pytest.fixture(scope="module")
async def shops(temporal, shared_model, tmp_path_factory):
    """A worker for each framework, started when it is first needed."""
    async with (
        Fleet(temporal, tmp_path_factory.mktemp("a"), {}) as one,
        Fleet(temporal, tmp_path_factory.mktemp("b"), {}) as other,
    ):
        yield {"pydantic_ai": one, "openai_agents": other}


class Shop:
    def __init__(self, name, fleet, model):
        self.module = import_module(f"tests.frameworks.shop.with_{name}")
        self.fleet, self.model = fleet, model

    async def start(self, case, *turns, **options):
        self.model.turns = list(turns)
        self.run = await self.fleet.start(self.module.chat, case, **options)
        return self.run

    async def outcome(self, case, *turns, **options):
        return await (await self.start(case, *turns, **options)).outcome()

    async def cancelled(self, case, *turns):
        """Cancel the run in the turn after these."""
        run = await self.start(case, *turns, HELD)
        await self.reached(f"turn {len(turns) + 1}")
        await run.cancel()
        return await run.outcome()

    async def reached(self, turn):
        await shown(self.run, lambda now: now.error or self.model.entries("chunk", turn))

    async def question(self):
        now = await shown(self.run, lambda now: now.questions or now.error or now.result)
        assert now.questions, now
        return now.questions[0].text

    @property
    def told(self):
        return json.dumps(self.model.entries("send")[-1].detail["input"])

    @property
    def requests(self):
        return len(self.model.entries("send"))


@pytest.fixture
def shop(request, shops, model, bank):
    return Shop(request.param, shops[request.param], model)


def kinds(bank):
    return [kind for kind, _ in bank.log]


def left(outcome):
    """What each call of a tool has left."""
    steps = effects(outcome).items()
    return {
        name: effect
        for name, effect in steps
        if effect != "none" and not re.search("(get_|list-)tools", name)
    }


# Declarations.


@BOTH
async def test_a_tool_declared_on_its_function_is_recorded_once_and_undone(shop, bank):
    calls = [(name, {"amount": 5}) for name in ("pay", "pay_sync", "hold")]
    outcome = await shop.cancelled("plain", Turn(calls=calls))
    assert outcome.clean and left(outcome) == dict.fromkeys(["pay", "pay_sync", "hold"], "undone")
    assert bank.balance == 0 and sorted(kinds(bank)) == ["hold"] * 3 + ["void"] * 3


@BOTH
async def test_a_tool_that_declares_nothing_leaves_a_cancelled_run_unclean(shop):
    outcome = await shop.cancelled("plain", call("mail", text="hello"))
    assert not outcome.clean and left(outcome) == {"mail": "unknown"}
    assert "@effect" in next(step.detail for step in outcome.steps if step.name == "mail")


@BOTH
async def test_a_tool_that_declares_nothing_acts_once_though_it_fails(shop, bank):
    jam = call("mail", text="jam")
    outcome = await shop.outcome("plain", jam, jam, DONE)
    assert len(bank.letters) == 1 and left(outcome)["mail"] in ("attempted", "unknown")


@BOTH
async def test_a_read_only_tool_is_tried_again(shop):
    outcome = await shop.cancelled("plain", call("search"))
    assert outcome.clean and "found" in shop.told and effects(outcome)["search"] == "none"


@PYDANTIC
async def test_one_line_declares_all_the_rest(shop, bank):
    outcome = await shop.cancelled("the rest", Turn(calls=[("search", {}), ("pay", {"amount": 5})]))
    assert outcome.clean and left(outcome) == {"pay": "undone"} and bank.balance == 0


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("readonly", 'is an Effect, "read_only" or "irreversible"'),
        (Effect(undo=tools.void, read_only=True), "can have no undo"),
        (Effect(undo=tools.hold), "not an activity"),
    ],
)
def test_a_bad_declaration_names_its_tool(given, said):
    with pytest.raises(UsageError, match=f"the effect of book.*{said}"):
        Effects({"book": given})


def test_options_by_name_add_to_what_a_function_declares():
    found = Effects({"pay": Effect(approve=True), "*": "read_only"}).of("pay", tools.pay)
    assert found == Effect(undo=tools.void, approve=True)


# Failures.


@BOTH
async def test_a_tool_that_failed_runs_again_only_after_its_undo_and_under_a_new_key(shop, bank):
    outcome = await shop.outcome("plain", call("pay", amount=13), DONE)
    assert kinds(bank) == ["hold", "void"] * 3 and len(bank.states) == 3 and outcome.clean


@PYDANTIC
async def test_a_tool_that_raises_model_retry_is_undone_before_the_next_try(shop, bank):
    refund = call("refund", amount=20)
    outcome = await shop.outcome("plain", refund, refund, DONE)
    assert left(outcome) == {"refund": "undone", "refund-2": "kept"} and outcome.clean
    assert kinds(bank) == ["hold", "void", "hold"] and bank.balance == 20


@BOTH
async def test_a_tool_past_the_frameworks_own_time_out_is_undone_before_the_model_hears(shop, bank):
    await shop.start("plain", call("pay_slowly", amount=5), HELD)
    await shop.reached("turn 2")
    assert bank.balance == 0 and "imed out" in shop.told
    assert set(left(await shop.run.show()).values()) == {"undone", "running"}
    await shop.run.cancel()
    assert (await shop.run.outcome()).clean


# Sub-agents.


@BOTH
@pytest.mark.parametrize("tool", ["ask_clerk", "ask_bare_clerk"])
async def test_a_sub_agent_in_a_tool_is_stopped_and_undone_and_its_spend_counts(
    shop, model, bank, tool
):
    second = call("hold" if tool == "ask_clerk" else "pay", amount=7)
    turns = [call("pay", amount=5), second, Turn("word " * 3000, pace=0.02), call("pay", amount=9)]
    model.turns_of["gpt-4o-mini"] = turns
    run = await shop.start("plain", call(tool), DONE)
    await shop.reached("turn 3")
    await run.cancel()
    outcome = await run.outcome()
    await model.wait_for("disconnected")
    assert outcome.clean and list(left(outcome).values()) == ["undone"] * 2
    assert shop.requests == 4 and bank.balance == 0 and len(bank.states) == 2
    assert outcome.spend.tokens > 3 * 105


@BOTH
async def test_a_sub_agents_tool_that_declares_nothing_leaves_the_run_unclean(shop, model):
    model.turns_of["gpt-4o-mini"] = [call("mail", text="hello"), Turn("Sent.")]
    run = await shop.start("plain", call("ask_clerk"), HELD)
    await eventually(lambda: shop.requests == 4)
    await run.cancel()
    outcome = await run.outcome()
    assert not outcome.clean and left(outcome) == {"mail": "unknown"}


@PYDANTIC
async def test_a_tool_that_is_not_tried_again_gives_its_error_and_what_it_left(shop, model):
    model.turns_of["gpt-4o-mini"] = [call("mail", text="hello"), call("pay", amount=13)]
    outcome = await shop.outcome("plain", call("ask_clerk"), DONE)
    assert left(outcome)["mail"] == "unknown"
    assert "unlucky" in outcome.error and "mail reads unknown" in outcome.error


@OPENAI
async def test_a_sub_agent_that_its_tool_leaves_behind_is_stopped(shop, model):
    model.turns_of["gpt-4o-mini"] = [HELD]
    outcome = await shop.outcome("plain", call("leave_clerk"), DONE)
    assert (outcome.result, outcome.clean) == ("Done.", True)
    await model.wait_for("disconnected", timeout=20)


@OPENAI
async def test_an_agent_as_a_tool_has_steps_of_its_own(shop, model, bank):
    model.turns_of["gpt-4o-mini"] = [call("pay", amount=5), HELD]
    run = await shop.start("plain", call("clerk", input="go"))
    await shop.reached("turn 2")
    await run.cancel()
    outcome = await run.outcome()
    assert outcome.clean and left(outcome) == {"pay": "undone"} and bank.balance == 0


# Agents that are built for one request.


@BOTH
async def test_an_agent_built_in_a_delegation_works_as_declared_and_replays(shop, bank):
    calls = [(name, {"amount": 5}) for name in ("hold", "pay_customer", "pay_sync")]
    run = await shop.start("built", Turn(calls=calls), call("pay_if_allowed", amount=1), HELD)
    assert await shop.question() == 'Run pay_if_allowed with {"amount": 1}?' and bank.balance == 15
    await run.answer("yes")
    await shop.reached("turn 3")
    assert bank.balance == 16 and "paid Ann" in shop.told
    await run.cancel()
    outcome = await run.outcome()
    assert outcome.clean and bank.balance == 0 and list(left(outcome).values()) == ["undone"] * 4
    history = await (await shop.fleet.handle(run)).fetch_history()
    check = ReplayCheck([shop.module], (await shop.fleet.client()).config, "default")
    assert (await check.check(history)).problem is None


@OPENAI
async def test_a_handoff_to_an_agent_that_no_worker_knows_keeps_its_undos(shop, bank):
    outcome = await shop.cancelled(
        "handoff", Turn(calls=[("transfer_to_billing", {})]), call("pay", amount=5)
    )
    assert outcome.clean and left(outcome) == {"pay": "undone"} and bank.balance == 0


# Pauses.


@BOTH
@pytest.mark.parametrize("answer", ["yes", "no"])
async def test_a_frameworks_approval_is_a_question_and_the_loop_goes_on(shop, bank, answer):
    run = await shop.start("plain", call("gated", amount=5), DONE)
    assert await shop.question() == 'Run gated with {"amount": 5}?' and not bank.log
    await run.answer(answer)
    outcome = await run.outcome()
    assert (outcome.result, bank.balance) == ("Done.", 5 * (answer == "yes"))


@BOTH
async def test_a_sub_agents_approval_is_a_question_too(shop, model, bank):
    model.turns_of["gpt-4o-mini"] = [call("gated", amount=5), DONE]
    run = await shop.start("plain", call("ask_clerk"), DONE)
    assert await shop.question() == 'Run gated with {"amount": 5}?' and not bank.log
    await run.answer("yes")
    assert (await run.outcome()).result == "Done." and bank.balance == 5


@BOTH
async def test_an_approval_that_depends_on_the_call_pays_once(shop, bank):
    run = await shop.start("plain", call("pay_large", amount=500), DONE)
    assert "500" in await shop.question() and bank.balance == 0
    await run.answer("yes")
    assert (await run.outcome()).result == "Done." and bank.balance == 500


@PYDANTIC
async def test_a_tools_question_goes_to_a_person(shop):
    run = await shop.start("plain", call("ask_customer", question="Which size?"), DONE)
    assert "Which size?" in await shop.question()
    await run.answer("medium")
    assert (await run.outcome()).result == "Done." and "medium" in shop.told


@PYDANTIC
async def test_a_handler_of_the_users_own_answers_first(shop, bank):
    outcome = await shop.outcome("handled", call("gated", amount=5), DONE)
    assert outcome.result == "Done." and bank.balance == 5


# Other ways to a tool.


@BOTH
async def test_a_streamed_run_has_the_same_steps(shop, model, bank):
    outcome = await shop.cancelled("streamed", call("pay", amount=5))
    await model.wait_for("disconnected")
    assert outcome.clean and left(outcome) == {"pay": "undone"} and bank.balance == 0


@PYDANTIC
async def test_the_tools_of_toolsets_keep_their_effects(shop, bank):
    calls = [(name, {"amount": 5}) for name in ("till_pay", "hold", "pay_sync")]
    run = await shop.start("toolsets", Turn(calls=calls), HELD)
    assert "pay_sync" in await shop.question()
    await run.answer("yes")
    await shop.reached("turn 2")
    await run.cancel()
    outcome = await run.outcome()
    assert left(outcome) == {name: "undone" for name, _ in calls} and bank.balance == 0


@PYDANTIC
async def test_a_tool_in_the_workflow_makes_a_step_of_its_function(shop, bank):
    outcome = await shop.cancelled("plain", call("pay_here", amount=5))
    assert outcome.clean and left(outcome) == {"pay": "undone"} and bank.balance == 0


@PYDANTIC
async def test_an_undo_gets_the_arguments_as_a_hook_left_them(shop, bank):
    await shop.cancelled("hooked", call("pay", amount=5))
    assert tools.UNDONE[-1] == {"amount": 10} and list(bank.amounts.values()) == [10]


@PYDANTIC
@pytest.mark.parametrize("case", ["output", "sync output"])
async def test_an_output_function_with_an_effect_is_a_step(shop, bank, case):
    outcome = await shop.outcome(case, call("final_result", amount=5))
    assert outcome.result == "paid" and list(left(outcome).values()) == ["kept"]


@PYDANTIC
async def test_an_output_function_that_only_reads_runs(shop):
    assert (await shop.outcome("declared output", call("final_result", text="a"))).result == "A"


@BOTH
async def test_a_providers_search_needs_no_declaration(shop):
    assert (await shop.outcome("web search", DONE)).result == "Done."


@OPENAI
@pytest.mark.parametrize(
    "turn", [call("post", text="hello"), call("by_hand")], ids=["post", "hand"]
)
async def test_an_activity_or_a_callback_that_declares_nothing_is_unknown(shop, bank, turn):
    outcome = await shop.cancelled("plain", turn)
    assert list(left(outcome).values()) == ["unknown"] and len(bank.letters) == 1


@OPENAI
async def test_a_guardrail_that_trips_undoes_the_tools_that_ran_beside_it(shop, bank):
    run = await shop.start("guarded", call("pay", amount=5), HELD)
    await shop.question()
    await eventually(lambda: bank.balance == 5)
    await run.answer("no")
    outcome = await run.outcome()
    assert (outcome.state, outcome.clean, bank.balance) == ("failed", True, 0)


@OPENAI
async def test_a_shell_that_is_workflow_code_asks_and_acts_through_steps(shop, bank):
    action = {"commands": ["a", "b"], "timeout_ms": None, "max_output_length": None}
    item = {
        "type": "shell_call",
        "id": "s",
        "call_id": "c",
        "status": "completed",
        "action": action,
    }
    run = await shop.start("shell", Turn(items=[item]), HELD)
    assert '["a", "b"]' in await shop.question() and not bank.log
    await run.answer("yes")
    await shop.reached("turn 2")
    await run.cancel()
    assert left(await run.outcome()) == {"pay": "undone"} and bank.balance == 0


@OPENAI
@pytest.mark.rare
async def test_a_tool_of_the_sdks_own_mcp_server_is_a_step(shop, tmp_path):
    shop.module.MCP_LOG[:] = [str(tmp_path / "log")]
    outcome = await shop.cancelled("mcp", call("reserve", name="a"), call("reserve", nmae="b"))
    assert not outcome.clean and "id-a" in shop.told
    assert (effects(outcome)["reserve"], effects(outcome)["reserve-2"]) == ("unknown", "unknown")


@pytest.mark.parametrize(
    ("shop", "case", "tool", "advice"),
    [
        ("pydantic_ai", "hosted", None, '{"mcp_server:crm": "read_only"}'),
        ("pydantic_ai", "background", None, "take `background` out"),
        ("pydantic_ai", "batch", None, "take BatchModelRequests out"),
        ("pydantic_ai", "no capability", None, "capabilities=[SagaCapability()]"),
        ("pydantic_ai", "built with toolsets", None, "at the top of a module"),
        ("pydantic_ai", "run-time tools", None, "Pass them to the agent constructor"),
        ("pydantic_ai", "built", call("closure"), "at the top of a module"),
        ("pydantic_ai", "toolsets", call("mail", text="a"), "in_workflow=True"),
        ("pydantic_ai", "plain", call("in_a_child", text="a"), "delegate_tool()"),
        ("pydantic_ai", "undeclared output", call("final_result", text="a"), '{"shout": '),
        ("openai_agents", "hosted", None, '{"hosted_mcp": "read_only"}'),
        ("openai_agents", "background", None, "take `background` out"),
        ("openai_agents", "closure", None, "at the top of a module"),
        *(
            ("openai_agents", case, None, "in_workflow=True")
            for case in ("other shell", "local shell", "patches", "custom", "computer")
        ),
    ],
    indirect=["shop"],
)
async def test_what_no_run_could_account_for_is_refused_before_it_acts(
    shop, bank, case, tool, advice
):
    outcome = await shop.outcome(case, tool or DONE, DONE)
    assert outcome.state == "failed" and advice in outcome.error
    assert shop.requests == bool(tool) and not bank.log


# Turns.


@pytest.mark.parametrize(
    ("shop", "case"),
    [("pydantic_ai", "plain"), ("pydantic_ai", "durable"), ("openai_agents", "plain")],
    indirect=["shop"],
)
async def test_a_turn_may_take_ten_minutes_and_fails_after_a_few_tries(shop, case):
    outcome = await shop.outcome(case, Turn("server_error", status=500))
    assert outcome.state == "failed" and shop.requests == 4
    history = await (await shop.fleet.handle(shop.run)).fetch_history()
    started = [event.activity_task_scheduled_event_attributes for event in history.events]
    turn = next(each for each in started if "model" in each.activity_type.name)
    assert turn.start_to_close_timeout.seconds >= 600


@BOTH
@pytest.mark.parametrize(
    "turn", [Turn("insufficient_quota", status=429), Turn("And so", cut=True)], ids=["quota", "cut"]
)
async def test_a_turn_that_could_only_end_the_same_way_is_not_sent_again(shop, turn):
    outcome = await shop.outcome("plain", turn)
    assert shop.requests == 1 and outcome.clean
    assert (
        outcome.result == turn.text or "max_output" in outcome.error or turn.text in outcome.error
    )


@BOTH
async def test_an_estimate_that_may_be_too_high_cancels_no_run(shop, model):
    run = await shop.start("image", Turn("A cat.", hold=True), budget={"tokens": 500})
    now = await shown(run, lambda now: now.spend.tokens)
    assert 500 < now.spend.tokens < 2000 and now.spend.overshoot is None
    model.release()
    assert (await run.outcome()).result == "A cat."


@BOTH
@pytest.mark.rare
async def test_a_long_chat_is_estimated_by_its_text_alone(shop, model):
    turns = [Turn("Then this.")] * 8 + [Turn("Then this.", hold=True)]
    run = await shop.start("long", *turns, budget={"tokens": 1000})
    now = await shown(run, lambda now: now.spend.estimated == ["model-9"] or now.reason)
    assert now.spend.tokens < 1000
    model.release()
    assert (await run.outcome()).result == "done"


@PYDANTIC
async def test_a_worker_of_the_users_own_says_which_plugin_it_lacks(shop, temporal, caplog):
    plugin = CountermandPlugin(shop.module, config=shop.fleet.config_file)
    async with Worker(await temporal.connect(), task_queue="lacking", plugins=[plugin]):
        await eventually(lambda: "lacks PydanticAIPlugin, which" in caplog.text)
