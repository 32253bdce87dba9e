import pytest

from dev.interop.environments import conda_program
from tests.conftest import agent, bank, book, feed, feed_fault, fleet, temporal  # noqa: F401


@pytest.fixture(scope="session")
def program():
    """The path of a program from a pinned conda-forge package, installed on first use."""

    return conda_program
