"""Posts a run's news to the callers of the A2A gateway."""
