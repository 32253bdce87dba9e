"""Tools for operators: checks, replay, and a local Temporal."""
