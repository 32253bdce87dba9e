"""A model that follows a script, behind OpenAI's Chat Completions and Responses APIs."""

from countermand.testing.model.server import ScriptedModel
from countermand.testing.model.turn import Turn

__all__ = ["ScriptedModel", "Turn"]
