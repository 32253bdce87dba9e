"""Workflow code. All of it is deterministic, and runs inside Temporal's sandbox."""
