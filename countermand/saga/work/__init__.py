"""What a Saga's calls return: one file for each kind of work."""
