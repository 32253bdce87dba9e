"""Starts, cancels, watches and repairs runs. It needs Temporal and the store, but no worker."""
