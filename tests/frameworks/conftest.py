import pytest

from countermand.testing import ScriptedModel
from dev.interop.environments import QUIET


@pytest.fixture(scope="session")
async def shared_model():
    async with ScriptedModel() as model:
        yield model


@pytest.fixture
def model(shared_model, monkeypatch):
    """One server for all tests, for an agent may read its model's address when it is imported."""
    ours = {"OPENAI_BASE_URL": shared_model.url, "OPENAI_API_KEY": "none"}
    for name, value in (QUIET | ours).items():
        monkeypatch.setenv(name, value)
    shared_model.journal.entries.clear()
    shared_model.turns_of.clear()
    shared_model.choose = None
    shared_model._released.clear()
    return shared_model
