"""Winds down what Temporal's reset cuts off from a run."""
