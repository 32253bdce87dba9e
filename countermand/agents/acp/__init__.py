"""Agents that speak the Agent Client Protocol: a process of their own for each task."""
