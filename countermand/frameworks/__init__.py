"""Runs an agent framework's own loop inside a delegation. Each has a module here, and an extra."""

from countermand import Effect

__all__ = ["Effect"]
