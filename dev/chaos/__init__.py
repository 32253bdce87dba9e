"""Runs a whole fleet under random faults, and checks its Outcomes against the other side's logs."""
