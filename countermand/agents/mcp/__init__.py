"""Calls the tools of MCP servers. Each call is a task of an adapter.

The client departs from the specification where that could repeat or hide an effect:

- It sends a call again after a broken stream only if the tool is read-only.
- After a 404 it fails the run's next call, and sends no undo in the new session, which lacks the
  state.
- It gives each run its own process unless the server is `stateless`, for servers keep state.
- It takes an answer that follows a cancel, for that shows how the call ended.
- It sends `tasks/cancel` for any task, declared or not, or the work would go on.
- It puts no time limit of its own on a call, since a tool may work for hours.
- It does not check a result against `outputSchema`: the tool has acted, whatever the shape.
"""
