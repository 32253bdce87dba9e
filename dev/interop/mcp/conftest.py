import os
from pathlib import Path

import pytest

from dev.interop.environments import QUIET, node_environment, python_environment
from tests.conftest import agent, book, feed, feed_fault, fleet, temporal  # noqa: F401

PINS = Path(__file__).with_name("pins")


@pytest.fixture(scope="session")
def python():
    return python_environment("mcp-python", PINS / "python.txt")


@pytest.fixture(scope="session")
def modules():
    return node_environment("mcp-node", PINS / "package.json") / "node_modules"


@pytest.fixture(scope="session")
def quiet(modules):
    return {"PATH": os.environ["PATH"], "NODE_PATH": str(modules), **QUIET}
