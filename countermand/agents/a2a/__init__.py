"""The adapter for A2A agents.

agent        the `Agent` that a worker uses
follow       sends a message and watches its task; stop cancels it and reads it back
probe        starts a task and stops it, to see what an agent does
output       reconciles what a stream said with what a read-back says
peer         the operations of one remote agent, in whatever dialect its card names
dialects     how each dialect spells them
agno         the one dialect whose tasks also behave differently
wire         tasks, messages and parts as JSON; metadata has the keys of our own
http         bounded requests, on the connections of transport and with credentials
"""
