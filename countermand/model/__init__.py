"""Plain data and rules. Nothing here knows Temporal or does I/O."""
