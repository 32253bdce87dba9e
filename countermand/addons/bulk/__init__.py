"""Cancels all the runs that a selector matches, and blocks those that start later."""
