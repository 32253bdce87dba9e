"""One delegation as an ACP agent, in versions 1 and 2. Needs the `acp` extra."""
