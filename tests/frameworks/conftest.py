import pytest

from countermand.testing import ScriptedModel
from dev.interop.environments import QUIET


@pytest.fixture(scope="module")
async def shared_model():
    async with ScriptedModel() as model:
        with pytest.MonkeyPatch.context() as patch:
            ours = {"OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": "none"}
            for name, value in (QUIET | ours).items():
                patch.setenv(name, value)
            yield model


@pytest.fixture
def model(shared_model):
    """One server for a file's tests, for a worker keeps its model's address."""
    shared_model.journal.entries.clear()
    shared_model.turns_of.clear()
    shared_model._released.clear()
    return shared_model
