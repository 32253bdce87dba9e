"""A2A agents.

agent        the `Agent` that a worker uses
client       the operations of one agent, in whatever dialect its card names
dialects     how each dialect spells them
agno_*       the one dialect whose tasks also behave differently
wire         tasks, messages and parts as JSON; metadata has the keys of our own
http         bounded requests, on the connections of transport and with credentials
probe        starts a task and stops it, to see what an agent does
"""
