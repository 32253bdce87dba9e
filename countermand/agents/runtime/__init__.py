"""What the protocols share. `remote` has the operations of an agent that keeps its own tasks, and
`following` and `stopping` are built on those alone."""
