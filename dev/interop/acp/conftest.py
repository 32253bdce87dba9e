from pathlib import Path

import pytest

from dev.interop.acp.tap import Tap
from dev.interop.environments import node_environment, python_environment
from tests.conftest import temporal  # noqa: F401
from tests.support.fleet import Fleet

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def npm_sdk():
    return node_environment("acp-sdk", HERE / "pins/sdk/package.json")


@pytest.fixture(scope="session")
def python_sdk():
    return python_environment("acp-python", HERE / "pins/python.txt")


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def version(request):
    return request.param


@pytest.fixture(params=["python", "npm"])
def peer(request, version, npm_sdk, python_sdk):
    """Gives the command of the `agent` or the `client` on one SDK, in one version."""

    def command(role):
        if request.param == "python":
            return [str(python_sdk), str(HERE / f"peers/{role}.py"), str(version)]
        return ["node", str(HERE / f"peers/{role}.mjs"), str(version), str(npm_sdk)]

    return command


@pytest.fixture
def tap(tmp_path, npm_sdk):
    return Tap(tmp_path, npm_sdk)


@pytest.fixture
async def fleet(temporal, tmp_path):  # noqa: F811
    async with Fleet(temporal, tmp_path, {}) as fleet:
        yield fleet
