"""What others are shown of a ledger, beside its Outcome."""
