"""A delegation's agent card, made from its docstring and the type of its input."""

from importlib.metadata import version
from typing import Any

from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.types import AgentCard
from google.protobuf.json_format import ParseDict

from countermand.agents.a2a.wire import Json
from countermand.gateway.a2a import inputs
from countermand.gateway.delegations import description, input_schema
from countermand.saga.delegation import Delegation
from countermand.settings.gateway import GatewaySettings

EXTENSION = "urn:countermand:a2a:v1"
_INTERFACES = (("JSONRPC", "1.0"), ("HTTP+JSON", "1.0"), ("JSONRPC", "0.3"))


class Card:
    def __init__(self, delegation: Delegation[Any, Any], settings: GatewaySettings) -> None:
        name = delegation.name
        about = description(delegation)
        modes = ["text/plain"] if inputs.takes_text(delegation) else inputs.JSON_MODES
        self._schema = input_schema(delegation)
        self._fields: Json = {
            "name": name,
            "description": about,
            "version": version("countermand"),
            "capabilities": {
                "streaming": True,
                "pushNotifications": bool(settings.webhooks),
                "extensions": [
                    {
                        "uri": EXTENSION,
                        "description": "Cancel reasons, deadlines, spend, and whether a task "
                        'left anything behind, under the metadata key "countermand".',
                    }
                ],
            },
            "defaultInputModes": modes,
            "defaultOutputModes": inputs.JSON_MODES,
            "skills": [
                {
                    "id": name,
                    "name": name,
                    "description": " ".join(about.split("\n\n")[0].split()),
                    "tags": ["delegation"],
                }
            ],
        }
        if settings.has_auth:
            self._fields |= {
                "securitySchemes": {"bearer": {"httpAuthSecurityScheme": {"scheme": "bearer"}}},
                "securityRequirements": [{"schemes": {"bearer": {"list": []}}}],
            }

    def at(self, url: str, strict: bool) -> Json:
        """A 1.0 card. Unless `strict` it has 0.3's fields too, which 1.0's schema forbids."""
        interfaces = [
            {"url": url, "protocolBinding": binding, "protocolVersion": release}
            for binding, release in _INTERFACES
        ]
        card = {**self._fields, "supportedInterfaces": interfaces}
        if not strict:
            card = agent_card_to_dict(ParseDict(card, AgentCard()))
        extension = card["capabilities"]["extensions"][0] | {
            "params": {"inputSchema": self._schema}
        }
        return card | {"capabilities": card["capabilities"] | {"extensions": [extension]}}
