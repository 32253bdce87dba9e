"""The config of the A2A gateway."""

from pydantic import BaseModel, ConfigDict


class GatewaySettings(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)
