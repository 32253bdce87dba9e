"""What a user's type checker is told. `make lint` has mypy check it; nothing runs it."""

from typing import Any, assert_type

from countermand import EffectState, Event, Outcome, Reply, Saga, State, Stop


async def count() -> int:
    return 1


async def spell(number: int) -> str:
    return str(number)


async def gathers(saga: Saga) -> None:
    assert_type(await saga.gather(saga.delegate("a", ""), saga.delegate("b", "")), list[Reply])
    assert_type(await saga.gather(saga.delegate("a", ""), saga.step(count)), list[Any])
    assert_type(await saga.gather(saga.step(spell, 1), saga.step(count)), list[Any])


def reads(outcome: Outcome, event: Event) -> bool:
    assert_type(outcome.state, State)
    assert_type(outcome.steps[0].effect, EffectState)
    assert_type(outcome.children[0].stop, Stop | None)
    assert_type(event.state, State | None)
    return outcome.state == "cancelled"  # type: ignore[comparison-overlap]
