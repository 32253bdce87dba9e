"""Countermand as a server of A2A, ACP and MCP. Each is only a client of Temporal."""
