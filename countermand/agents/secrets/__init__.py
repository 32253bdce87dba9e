"""Keeps secrets out of history, out of logs, and from other programs."""
