"""Agno's AgentOS, which has A2A 0.3's bodies but rules of its own."""
