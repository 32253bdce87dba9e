"""Steps and undos that write down what they really did, for workers in the test's own process."""

import asyncio
from collections import defaultdict

import pytest
from temporalio import activity
from temporalio.exceptions import ApplicationError

from countermand import Reply, Undo, step_key
from tests.support.fleet import eventually


class Book:
    """`log` has "+name" for each step done and "-name" for each undo."""

    def __init__(self):
        self.log = []
        self.begun = []
        self.keys = defaultdict(list)
        self.undos = {}
        self.failing = set()
        self._gates = {}

    @property
    def standing(self):
        """What has been done, and not undone."""
        return {line[1:] for line in self.log if line[0] == "+" and f"-{line[1:]}" not in self.log}

    def hold(self, *lines):
        """Make these wait, once begun, until they are released."""
        self._gates |= {line: asyncio.Event() for line in lines}

    def release(self, *lines):
        for line in lines or list(self._gates):
            self._gates[line].set()

    async def reached(self, *lines):
        await eventually(lambda: set(lines) <= set(self.begun))

    async def write(self, line):
        self.begun.append(line)
        self.keys[line].append(step_key())
        if line in self._gates:
            await self._gates[line].wait()
        if line in self.failing:
            raise ApplicationError(f"{line} broke", non_retryable=True)
        self.log.append(line)


current = Book()


@pytest.fixture
def book():
    global current
    current = Book()
    yield current
    current.release()


@activity.defn
async def act(name: str) -> str:
    await current.write(f"+{name}")
    return name.upper()


@activity.defn
async def revert(undo: Undo[str, str]) -> None:
    current.undos[undo.input] = undo
    await current.write(f"-{undo.input}")


@activity.defn
async def recall(undo: Undo[str, Reply]) -> None:
    current.undos[undo.input] = undo
    await current.write(f"-{undo.input}")


def do(saga, name, **options):
    """A step with an undo."""
    return saga.step(act, name, name=name, **{"undo": revert, **options})


def ask(saga, name, **options):
    """A task for the agent, whose message is its name."""
    return saga.delegate("agent", name, name=name, **options)
