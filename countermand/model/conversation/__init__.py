"""What a model's loop has said, and how that becomes messages which are valid and true.

record     what a loop writes to its run's ledger as it goes
formats    each framework's messages, as JSON
messages   a run's messages, with what the ledger says of each call
"""
