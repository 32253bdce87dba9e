"""Countermand as an A2A server and as an ACP agent. Both are only clients of Temporal."""
