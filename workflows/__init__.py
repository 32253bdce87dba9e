"""This fleet's delegations, one a file."""
