"""What the chats in these tests talk to. The book says what their steps really did."""

import asyncio
from collections.abc import Awaitable, Callable

from temporalio import activity

from countermand import Messages, Saga, Undo, current_step, delegation, effect, history
from tests.support import steps
from tests.support.steps import do

SECRET = "the system prompt"


@activity.defn
async def speak(words: str) -> None:
    current_step().emit("reasoning", "Hm.")
    current_step().emit("prompt", SECRET)
    current_step().emit("reply", words)


@delegation
async def loop(saga: Saga, text: str) -> str:
    """A loop with no model. Each word is a call: `name` acts, `name?` asks first, and `name!` is
    irreversible. It ends by repeating what its user has said so far.
    """
    earlier = await history()
    with Messages("plain", [*earlier, {"role": "user", "content": text}]) as messages:
        await saga.step(speak, "On it. ", name="model", read_only=True)
        for word in text.split():
            name = word.rstrip("?!")
            with Messages.call(name, "act", {"name": name}) as call:
                if word.endswith("?"):
                    await saga.approve(f"Do {name}?")
                options = {"undo": None, "irreversible": True} if word.endswith("!") else {}
                call.result = await do(saga, name, **options)
        reply = "|".join([*(each["content"] for each in earlier if each["role"] == "user"), text])
        await saga.step(speak, reply, name="model-2", read_only=True)
        messages.add([{"role": "assistant", "content": reply}])
    return reply


@activity.defn
async def uncharge(undo: Undo[dict, None]) -> None:
    await steps.current.write("-charge")


@effect(undo=uncharge)
async def charge(card: str) -> None:
    await steps.current.write("+charge")


@activity.defn
async def any_agent() -> None:
    await charge(SECRET)


@delegation
async def in_a_step(saga: Saga, text: str) -> None:
    await saga.step(any_agent, read_only=True)
    await saga.approve("Keep it?")


@effect(undo=uncharge, approve=True, on_decline="continue")
async def credit(dollars: int) -> None:
    await steps.current.write(f"+{dollars}")


@activity.defn
async def crediting_agent() -> None:
    await asyncio.gather(credit(1), credit(2))


@delegation
async def credits(saga: Saga, text: str) -> None:
    await saga.step(crediting_agent, read_only=True)


@delegation
async def beside(saga: Saga, text: str) -> None:
    """One call needs an approval while another is at work."""

    async def call(name: str, work: Callable[[], Awaitable[object]]) -> None:
        with Messages.call(name, name, {}):
            await work()

    with Messages("plain", None):
        await asyncio.gather(call("credit", lambda: credit(1)), call("slow", lambda: do(saga, "a")))


@delegation
async def form(saga: Saga, text: str) -> str:
    return repr(await saga.ask("How many?", type=int | None))


@delegation
async def relay(saga: Saga, text: str) -> str:
    await saga.delegate("agent", text, name="helper")
    return "what the agent did not say"


@delegation
async def nested(saga: Saga, text: str) -> str:
    await saga.step(speak, "Before. ", read_only=True)
    return await saga.delegate(relay, text, name="inner")


@delegation
async def total(saga: Saga, numbers: list[int]) -> int:
    return sum(numbers)


@delegation
async def panel(saga: Saga, text: str) -> str:
    async def one(saga: Saga, topic: str) -> str:
        return await saga.ask(f"{topic}?", choices=["hot", "cold"])

    return " ".join(await saga.gather(*(saga.branch(one, t, name=t) for t in ("tea", "jam"))))


ALL = [loop, in_a_step, credits, beside, form, relay, nested, total, panel]
