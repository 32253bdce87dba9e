"""Reads runs back from Temporal. That needs no worker, and none of the user's code."""
