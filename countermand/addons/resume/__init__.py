"""Lets a new run go on from a stopped one: it reuses what still stands, and undoes the rest."""
