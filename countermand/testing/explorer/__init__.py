"""The cancel explorer: runs a delegation once for each point at which it can be interrupted."""
