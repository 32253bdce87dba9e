"""A delegation that does what its input says, one word after another. All of it writes the book.

a            a step with an undo            a=b      the same step, with the argument b
read:a       a read-only step               mail:a   an irreversible one
plain:a      a step with no undo            raw:a    an activity that the code starts itself
tool:a       the same, declared a step      task:a   a task for the agent, with an undo
calls:a,b    one step that calls an `@effect` function for each; `!a` is irreversible
child:a b    a child delegation, which does these      own:a b   one that is not adopted
both:a b|c   two branches at once           again    continue as new with the rest
yes?         an approval                    wait     a question
fail, commit, spend
"""

from datetime import timedelta

from temporalio import activity, workflow

from countermand import Saga, Undo, delegation, effect
from tests.support import steps
from tests.support.fleet import shown
from tests.support.steps import act, recall, revert

MINUTE = timedelta(minutes=1)


@activity.defn
async def revert_call(undo: Undo[dict, tuple[str, int]]) -> None:
    steps.current.undos[undo.input["name"]] = undo
    await steps.current.write(f"-{undo.input['name']}")


@effect(undo=revert_call)
async def call(name: str) -> tuple[str, int]:
    await steps.current.write(f"+{name}")
    return name.upper(), 1


@effect(irreversible=True)
def post(name: str) -> str:
    steps.current.log.append(f"+{name}")
    return name.upper()


@activity.defn
async def loop(names: list[str]) -> str:
    results = [post(name[1:]) if name[0] == "!" else await call(name) for name in names]
    return repr(results)


async def perform(saga, word):
    kind, _, rest = word.partition(":")
    match kind:
        case "read" | "mail" | "plain":
            options = {"read_only": kind == "read", "irreversible": kind == "mail"}
            name, _, argument = rest.partition("=")
            return await saga.step(act, argument or name, name=name, **options)
        case "raw":
            return await workflow.execute_activity(act, rest, start_to_close_timeout=MINUTE)
        case "tool":
            with saga.as_step(rest, undo=revert, input=rest):
                return await workflow.execute_activity(act, rest, start_to_close_timeout=MINUTE)
        case "task":
            return (await saga.delegate("agent", rest, name=rest, undo=recall)).text
        case "calls":
            return await saga.step(loop, rest.split(","), on_cancel="interrupt")
        case "child" | "own":
            return await saga.delegate(script, rest.split(), name=kind, adopt=kind == "child")
        case "both":
            sides = zip(("left", "right"), rest.split("|"), strict=True)
            return await saga.gather(*(saga.branch(each, w.split(), name=n) for n, w in sides))
        case "yes?":
            return await saga.approve("Go ahead?")
        case "wait":
            return await saga.ask("Go on?")
        case "commit":
            return await saga.commit()
        case "spend":
            return saga.spend(usd=1) and None
        case "fail":
            raise ValueError("no")
    name, _, argument = word.partition("=")
    return await saga.step(act, argument or name, name=name, undo=revert)


async def each(saga, words):
    results = []
    for number, word in enumerate(words, 1):
        if word == "again":
            await saga.continue_as_new(words[number:])
        results.append(await perform(saga, word))
    return results


@delegation
async def script(saga: Saga, words: list[str]) -> list:
    return await each(saga, words)


@delegation(keep_on=["budget-exceeded", "thrift"])
async def thrifty(saga: Saga, words: list[str]) -> list:
    return await each(saga, words)


async def started(fleet, *words, delegation=script, **options):
    if not fleet._serving:
        await fleet.serve("tests.after_stop.script", "tests.support.steps")
    return await fleet.start(delegation, list(words), **options)


async def asking(run):
    await shown(run, lambda outcome: outcome.questions)
    return run


async def stopped(fleet, *words, keep=True, **options):
    """A run that has been cancelled at its first question."""
    run = await asking(await started(fleet, *words, **options))
    await run.cancel(keep=keep, by="ann")
    assert (await run.outcome()).clean
    return run


def effects(outcome):
    """By path, of the whole tree."""
    found = {step.name: step.effect for step in outcome.steps}
    for child in outcome.children:
        found |= {child.name: child.effect} if child.effect else {}
        found |= {f"{child.name}/{path}": each for path, each in effects(child).items()}
    return found
