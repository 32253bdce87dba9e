"""Calls the tools of MCP servers. Each call is a task of an adapter."""
