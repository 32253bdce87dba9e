"""Follows and stops the tasks of agents, and knows nothing of Temporal.

base        `Agent`, which is all that a worker sees; registry makes one of a config entry
runtime/    following and stopping, for any agent whose tasks can be read back
a2a/ mcp/   those protocols' operations for the runtime; adapter has those of a user's Adapter
acp/        an `Agent` of its own, since a turn lives in a process and cannot be read back
processes/  runs a program so that none of its processes outlives it unseen
secrets/    the scrubber, and each user's credentials
"""
