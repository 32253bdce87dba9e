"""Cancels a run once none of those who were streaming it is left, at any gateway."""
