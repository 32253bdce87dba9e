"""The built-in delegation `fanout`: calls to agents, described in JSON rather than Python."""
