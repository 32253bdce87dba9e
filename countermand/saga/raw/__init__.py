"""Enters in the ledger what a delegation starts with Temporal's own calls, and not its Saga."""
