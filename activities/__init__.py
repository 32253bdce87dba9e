"""The forward steps of the delegation of the same name, and the types that they take."""
