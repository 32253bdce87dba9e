import pytest

from countermand.testing import ScriptedModel
from dev.interop.environments import QUIET
from tests.conftest import agent, bank, temporal  # noqa: F401
from tests.support.fleet import Fleet


@pytest.fixture(scope="session")
async def shared_model():
    async with ScriptedModel() as model:
        with pytest.MonkeyPatch.context() as patch:
            ours = {"OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": "none"}
            for name, value in (QUIET | ours).items():
                patch.setenv(name, value)
            yield model


@pytest.fixture
def model(shared_model):
    """One server for all tests, for an agent reads its model's address when it is imported."""
    shared_model.journal.entries.clear()
    shared_model._released.clear()
    return shared_model


@pytest.fixture
async def fleet(temporal, agent, model, bank, tmp_path):  # noqa: F811
    async with Fleet(temporal, tmp_path, {"airline": {"a2a": agent.url}}) as fleet:
        yield fleet
