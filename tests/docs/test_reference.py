"""The reference has all that is public."""

import re

import pytest

import countermand
from countermand import adapters, testing
from countermand.agents.a2a.settings import A2ASettings
from countermand.agents.acp.settings import ACPSettings
from countermand.agents.mcp.settings import MCPSettings
from countermand.settings.config import Config
from countermand.settings.gateway import GatewaySettings
from tests.support.fleet import ROOT

REFERENCE = ROOT / "docs/reference"


def test_every_public_name_has_an_entry():
    text = "".join(page.read_text() for page in REFERENCE.glob("*.md"))
    entries = set(re.findall(r"^::: \S+\.(\w+)$", text, re.MULTILINE))
    assert {*countermand.__all__, *adapters.__all__, *testing.__all__} - entries == set()


@pytest.mark.parametrize("kind", [Config, A2ASettings, ACPSettings, MCPSettings, GatewaySettings])
def test_every_key_of_the_config_is_described(kind):
    described = re.findall(r"`(\w+)[`.]", (REFERENCE / "config.md").read_text())
    keys = {field.alias or name for name, field in kind.model_fields.items()}
    assert keys - set(described) == set()
