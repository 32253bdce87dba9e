"""The inverse of each step, in a file of the same name."""
