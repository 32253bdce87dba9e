"""Countermand."""
