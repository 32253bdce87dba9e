"""The delegations that every worker serves."""
